import math
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from checkpoint.huggingface.config import read_pretrained
from checkpoint.huggingface.weights import fetch_weights
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.checkpoint import runs
from tests.checkpoint.huggingface.models import (
    BASE,
    CASES,
    ORIGINAL,
    architecture_of,
    assert_same_function,
    assert_same_on_packed_documents,
    edit_json,
    random_model,
)
from tests.one_process import OneProcess, import_weights
from training.job.resolve import plan_job

INDEX = "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"


def imported(name):
    architecture = read_pretrained(name).architecture
    model = OneProcess(architecture)
    import_weights(fetch_weights(name, architecture), model.pieces)
    return model


def loaded(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)


@pytest.mark.parametrize("case", CASES)
def test_an_imported_model_computes_what_transformers_does(tmp_path, case):
    family, settings, _ = CASES[case]
    theirs = random_model(family, **settings)
    theirs.save_pretrained(tmp_path, max_shard_size="20KB")
    ours = imported(tmp_path)
    assert ours.architecture == architecture_of(case)
    assert_same_function(ours, theirs)
    assert_same_on_packed_documents(ours, theirs)


def test_gemmas_config_as_it_was_first_published(tmp_path):
    random_model("gemma3_text", **CASES["gemma3"][1]).save_pretrained(tmp_path)
    older = {
        "rope_parameters": ..., "layer_types": ..., "_sliding_window_pattern": ...,
        "sliding_window_pattern": 3, "rope_theta": 700, "rope_local_base_freq": 30,
        "rope_scaling": {"rope_type": "linear", "factor": 8.0},
    }  # fmt: skip
    edit_json(tmp_path / "config.json", **older)
    assert_same_function(imported(tmp_path), loaded(tmp_path))


LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN = {"type": "yarn", "factor": 4.0, ORIGINAL: 64}


@pytest.mark.parametrize(
    "older",
    [
        {"rope_scaling": None},
        {"rope_scaling": {"type": "linear", "factor": 2.0}},
        {"rope_scaling": {**LLAMA3, ORIGINAL: 32}},
        {"rope_scaling": LLAMA3},
        {"rope_scaling": {**LLAMA3, ORIGINAL: 32}, ORIGINAL: 100},
        {"rope_scaling": YARN},
        {"rope_scaling": {**YARN, "factor": None}},
        {"rope_scaling": {**YARN, "mscale": 2.0, "mscale_all_dim": 0.5}},
        {"rope_scaling": YARN, "rope_parameters": {"rope_type": "default", "rope_theta": 9.0}},
    ],
    ids=str,
)
def test_older_spellings_of_rope(tmp_path, older):
    random_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **{"rope_parameters": ..., "rope_theta": 300, **older})
    assert_same_function(imported(tmp_path), loaded(tmp_path))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_each_rank_gets_its_slices_and_mtp_layers_are_left(tmp_path, dtype):
    random_model().to(dtype).save_pretrained(tmp_path)
    stored, architecture = load_file(tmp_path / "model.safetensors"), replace(BASE, mtp_layers=1)
    folder = fetch_weights(tmp_path, architecture)
    for rank in range(6):
        pieces = runs.blank(rank, tp=2, dp=3, architecture=architecture)["weight"]
        import_weights(folder, pieces)
        for piece in pieces:
            if piece.name.startswith("mtp."):
                assert piece.tensor.isnan().all()
                continue
            name = {"embedding.weight": EMBEDDING, HEAD: HEAD}.get(
                piece.name, f"model.{piece.name}"
            )
            assert torch.equal(piece.tensor, runs.part_of(stored[name], piece.box).float())


def rewrite(folder, change):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    save_file(tensors, path)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
        lambda tensors: tensors.update({"model.rotary_emb.inv_freq": torch.ones(4)}),
    ],
    ids=["both names", "the head's name", "stored frequencies"],
)
def test_tied_weights_as_other_tools_store_them(tmp_path, change):
    theirs = random_model(tie_word_embeddings=True)
    theirs.save_pretrained(tmp_path)
    rewrite(tmp_path, change)
    assert torch.equal(imported(tmp_path).weights["embedding.weight"], theirs.lm_head.weight)


WRONG_TENSORS = {
    "lack lm_head.weight": lambda tensors: tensors.pop(HEAD),
    "no place for score.weight": lambda tensors: tensors.update({"score.weight": torch.ones(2)}),
    r"lm_head.weight has the shape \(260, 32\)": lambda t: t.update({HEAD: t[HEAD][1:]}),
    "lm_head.weight is quantized": lambda tensors: tensors.update({HEAD: tensors[HEAD].char()}),
}


@pytest.mark.parametrize("words", WRONG_TENSORS)
def test_wrong_tensors_are_named(tmp_path, words):
    random_model().save_pretrained(tmp_path)
    rewrite(tmp_path, WRONG_TENSORS[words])
    with pytest.raises(UserError, match=words):
        fetch_weights(tmp_path, BASE)


def test_a_config_that_contradicts_the_weights_is_refused(tmp_path):
    random_model().save_pretrained(tmp_path)
    with pytest.raises(UserError, match=r"lm_head\.weight differs"):
        fetch_weights(tmp_path, replace(BASE, tie_embeddings=True))
    with pytest.raises(UserError, match="too small"):
        import_weights(tmp_path, runs.pieces_of({HEAD: torch.full((262, 32), math.nan)}))


def test_what_transformers_would_read_besides_or_instead_is_refused(tmp_path):
    random_model().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", transformers_weights="model.safetensors")
    imported(tmp_path)
    edit_json(tmp_path / "config.json", transformers_weights="tuned.safetensors")
    with pytest.raises(UserError, match=r"points to tuned\.safetensors"):
        imported(tmp_path)
    (tmp_path / "adapter_config.json").write_text("{}")
    for _ in ("beside a model", "alone"):
        with pytest.raises(UserError, match="would add a peft adapter"):
            imported(tmp_path)
        (tmp_path / "config.json").unlink(missing_ok=True)


def test_of_several_sets_of_weights_those_of_transformers_are_read(tmp_path):
    random_model().save_pretrained(tmp_path, max_shard_size="20KB")
    other = {name: 2 * tensor for name, tensor in random_model().state_dict().items()}
    for name in ("consolidated.safetensors", "model.safetensors"):
        save_file(other, tmp_path / name, {"format": "pt"})
        assert torch.equal(imported(tmp_path).weights[HEAD], loaded(tmp_path).lm_head.weight)


def test_a_config_file_stands_for_its_folder(tmp_path):
    random_model().save_pretrained(tmp_path)
    job = plan_job(load_config([f"model.init_from={tmp_path}/config.json"], "plan"))
    assert (job.setup.architecture.vocab_size, job.origin.source) == (261, str(tmp_path))


def test_broken_files_are_named(tmp_path):
    def refused(words):
        with pytest.raises(UserError, match=words):
            fetch_weights(tmp_path, BASE)

    random_model().save_pretrained(tmp_path, max_shard_size="20KB")
    first, second, *_ = sorted(tmp_path.glob("*.safetensors"))
    second.write_bytes(first.read_bytes())
    refused(f"is in both {first.name} and {second.name}")
    first.write_bytes(first.read_bytes()[:-1])
    refused(f"{first.name} is not a readable")
    first.unlink()
    refused(f"lacks {first.name}")
    edit_json(tmp_path / INDEX, weight_map={HEAD: f"../{second.name}"})
    refused("no safetensors file in its folder")
    (tmp_path / INDEX).rename(tmp_path / "pytorch_model.bin")
    refused("never loads pickle")
