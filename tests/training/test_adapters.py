"""Adapters on experts against peft, and peft's adapters as the start of a run."""

import json
import os
import subprocess
import sys

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.nn.functional import cross_entropy

from model.parameters import EMBEDDING
from model.tuning import token_delta_name
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.checkpoint.huggingface.models import edit_json, random_model
from tests.checkpoint.runs import alone
from tests.hub_server import NAME, HubServer
from tests.marks import slow
from tests.one_process import OneProcess, random_samples
from tests.training import runs
from tests.training.test_tuning import JOB, base_model
from training.job.resolve import fetch_origin, plan_job
from training.weights import fill_weights

TOKENS = random_samples(2, 30, 261)[0]
IDS = torch.as_tensor(TOKENS)
STACKS = ["experts.gate_up_proj", "experts.down_proj"]
MIXTURES = ["mixtral", "qwen2_moe", "deepseek_v3", "glm4_moe", "qwen3_5_moe", "qwen3_next"]


def pefts_adapter(folder, case, **settings):
    """Saved in `folder / "adapter"`, with no factor at zero."""
    config = peft.LoraConfig(**{"r": 3, "lora_alpha": 5, **settings})
    theirs = peft.get_peft_model(base_model(folder / "base", case), config)
    generator = torch.Generator().manual_seed(0)
    for factor in (each for each in theirs.parameters() if each.requires_grad):
        factor.detach().normal_(0, 0.2, generator=generator)
    theirs.save_pretrained(folder / "adapter")
    return theirs


def job_from(source, *overrides):
    settings = [f"model.init_from={source}", "data.tokenizer=bytes", *overrides]
    return plan_job(load_config(settings, "plan"))


def loaded(source, *overrides):
    job = fetch_origin(job_from(source, *overrides))
    ours = OneProcess(job.setup.architecture)
    fill_weights(job, ours.pieces, alone)
    return ours, job


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("qwen3_moe", {"target_modules": ["gate_proj", "up_proj", "down_proj"]}),  # twice the rank
        ("qwen3_moe", {"target_modules": ["q_proj"], "target_parameters": STACKS}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[:1]}),
        ("qwen3_moe", {"target_modules": [], "target_parameters": STACKS[1:]}),
        ("gpt_oss", {"target_modules": ["v_proj"], "target_parameters": STACKS}),
        ("qwen3_5", {"target_modules": "all-linear", "use_rslora": True}),
        ("llama", {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [1]}),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": [9, int(IDS[0, 1])]}),
        *(
            slow(case, {"target_modules": ["o_proj"], "target_parameters": STACKS})
            for case in [*MIXTURES, "gemma4_moe"]
        ),
    ],
)
def test_a_loaded_adapter_has_pefts_loss_and_raw_gradients(tmp_path, case, settings):
    theirs = pefts_adapter(tmp_path, case, **settings)
    ours, job = loaded(tmp_path / "adapter")
    loss = cross_entropy(theirs(IDS[:, :-1]).logits.flatten(0, 1), IDS[:, 1:].flatten())
    loss.backward()
    assert ours.backward(TOKENS) == pytest.approx([loss.item()], rel=1e-5)
    # The loss has proved the places, so they may say whose gradient is whose.
    trained = {
        n.replace(".default", ""): p for n, p in theirs.named_parameters() if p.requires_grad
    }
    expected = {
        name: trained[place.tensor].grad[list(place.rows), place.columns]
        for name, place in job.origin.adapter.places.items()
    }
    assert sum(map(torch.numel, expected.values())) == sum(map(torch.numel, trained.values()))
    torch.testing.assert_close(ours.gradients, expected, rtol=1e-4, atol=5e-6)


@pytest.mark.parametrize(
    ("case", "overrides", "fused"),
    [
        ("qwen3_moe", [], False),
        ("gpt_oss", [], True),
        slow("qwen3_moe", ["model.lora.gate_up_rank=4"], True),
        slow("mixtral", ["model.lora.gate_up_rank=3"], True),
        slow("gemma4_moe", [], True),
        *(slow(case, [], case == "qwen3_5_moe") for case in MIXTURES),
    ],
)
def test_both_exports_of_expert_adapters_load_and_come_back(cli, tmp_path, case, overrides, fused):
    base = base_model(tmp_path / "base", case)
    targets = "model.lora.targets=[experts,o_proj]"
    cli("train", *JOB, targets, *overrides, "model.lora.tokens=[101,32]", "run.dir=run")
    cli("export", "run", "merged")
    cli("export", "run", "adapter", "--adapter")
    names = load_file(tmp_path / "adapter/adapter_model.safetensors")
    assert any(".experts.1." in name for name in names) != fused
    before = {name: weight.clone() for name, weight in base.state_dict().items()}
    merged = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "merged", experts_implementation="eager"
    )
    stacks = [name for name in before if name.endswith(tuple(STACKS))]
    assert stacks and all((merged.state_dict()[n] - before[n]).abs().max() > 1e-3 for n in stacks)
    adapted, expected = (
        peft.PeftModel.from_pretrained(base, tmp_path / "adapter"),
        merged(IDS).logits,
    )
    torch.testing.assert_close(adapted(IDS).logits, expected, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged.state_dict())
    ours, _ = loaded(tmp_path / "adapter")
    torch.testing.assert_close(ours.logits(TOKENS), expected[:, :-1], rtol=1e-4, atol=1e-4)


@pytest.mark.system
@pytest.mark.parametrize(
    ("matrices", "more"),
    [
        (["gate_proj", "up_proj"], []),
        (["down_proj"], ["model.lora.gate_up_rank=8"]),
        (["*"], ["model.lora.rank=6", "model.lora.alpha=10", "model.lora.gate_up_rank=8"]),
    ],
)
def test_adapters_on_some_of_the_experts_matrices_load_and_come_back(cli, tmp_path, matrices, more):
    base, targets = base_model(tmp_path / "base", "qwen3_moe"), [f"experts.*.{m}" for m in matrices]
    cli("train", *JOB, f"model.lora.targets={targets}", *more, "run.dir=run")
    cli("export", "run", "adapter", "--adapter")
    before = base(IDS).logits[:, :-1]
    after = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(IDS).logits[:, :-1]
    assert (after - before).abs().max() > 1e-2
    ours, _ = loaded(tmp_path / "adapter")
    torch.testing.assert_close(ours.logits(TOKENS), after, rtol=1e-4, atol=1e-4)


def test_an_adapters_token_row_does_not_reach_added_tokens(tmp_path):
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], trainable_token_indices=[9])
    random_model("llama", vocab_size=250, tie_word_embeddings=True).save_pretrained(
        tmp_path / "base"
    )
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    theirs = peft.get_peft_model(base, config)
    for factor in (each for each in theirs.parameters() if each.requires_grad):
        factor.detach().add_(1)
    theirs.save_pretrained(tmp_path / "adapter")
    ours, _ = loaded(tmp_path / "adapter", "model.vocab_size=261")
    first, *added = ours.weights[token_delta_name(EMBEDDING)]
    assert first.allclose(torch.ones(())) and added and not torch.stack(added).any()


@pytest.mark.system
def test_a_run_from_an_adapter_keeps_its_settings_and_its_base(cli, tmp_path):
    pefts_adapter(tmp_path, "llama", target_modules=["q_proj", "down_proj"], lora_dropout=0.1)
    job = [each for each in JOB if not each.startswith("model.")] + ["model.init_from=adapter"]
    assert "without dropout" in cli("train", *job, "run.dir=one").stdout
    cli("train", *job, "parallel.tp=2", "train.exit_at_step=1", "run.dir=run")
    job.append("model.init_from=./adapter/")
    cli("train", *job, "parallel.dp=2", "train.exit_at_step=null", "run.dir=run")
    expected = runs.results(tmp_path / "one")
    assert runs.results(tmp_path / "run") == [pytest.approx(row, rel=2e-5) for row in expected]
    cli("export", "run", "again", "--adapter")
    config = json.loads((tmp_path / "again/adapter_config.json").read_text())
    assert (config["r"], config["lora_alpha"], len(config["target_modules"])) == (3, 5, 4)
    assert config["base_model_name_or_path"] == str(tmp_path / "base")
    with pytest.raises(UserError, match=r"model\.lora\.rank is 8 here, and 3 there"):
        job_from(tmp_path / "adapter", "model.lora.rank=8")


@pytest.mark.system
def test_an_adapter_on_the_hub_needs_no_config_json(tmp_path):
    pefts_adapter(tmp_path, "llama", target_modules=["q_proj"])
    hub = HubServer()
    hub.push(tmp_path / "adapter")
    env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "hub")}
    code = f"import pipeloom; pipeloom.plan(['model.init_from={NAME}', 'data.tokenizer=bytes'])"
    try:
        for offline in "01":
            answer = run_python(code, env | {"HF_HUB_OFFLINE": offline})
            assert "Training 384 of" in answer
    finally:
        hub.close()


def run_python(code, env):
    done = subprocess.run(
        [sys.executable, "-c", code], env=os.environ | env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout + done.stderr


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"use_dora": True}, "use_dora is True"),
        ({"bias": "all"}, "bias is 'all'"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights is 'pissa'"),
        ({"peft_type": "IA3"}, "peft_type"),
        ({"next_years_option": 2}, "next_years_option"),
        ({"rank_pattern": {"q_proj": 4}}, "rank_pattern"),
        ({"alpha_pattern": {"q_proj": 9}}, "alpha_pattern"),
        ({"r": 4}, r"lora_A.weight is \(3, 32\), and should be \(4, 32\)"),
        ({"base_model_name_or_path": None}, "names no base"),
        ({"base_model_name_or_path": "/gone"}, "set base_model_name_or_path"),
    ],
)
def test_what_is_not_computed_is_refused_by_name(tmp_path, changes, words):
    pefts_adapter(tmp_path, "llama", target_modules=["q_proj"])
    edit_json(tmp_path / "adapter/adapter_config.json", **changes)
    with pytest.raises(UserError, match=words):
        job_from(tmp_path / "adapter")


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
def test_an_adapter_on_the_head_is_not_dropped(tmp_path):
    pefts_adapter(tmp_path, "llama", target_modules=["q_proj", "lm_head"])
    with pytest.raises(UserError, match=r"lm_head.* is no adapter of a layer's matrix"):
        job_from(tmp_path / "adapter")


@pytest.mark.parametrize(
    ("targets", "words"),
    [("experts.1", "Name all experts"), ("experts.*.up_proj", "together with their up")],
)
def test_a_part_of_a_stack_takes_no_adapter(targets, words):
    settings = ["model.moe.experts=4", "model.lora.rank=2", f"model.lora.targets=['{targets}']"]
    with pytest.raises(UserError, match=words):
        plan_job(load_config(settings, "plan"))


def test_only_an_entry_with_the_word_experts_reaches_them():
    settings = "model.moe.experts=4 model.moe.dense_layers=1 model.lora.rank=2"
    job = plan_job(load_config([*settings.split(), "model.lora.targets=[mlp]"], "plan"))
    assert {name.split(".")[1] for name in job.setup.architecture.tuning.adapted} == {"0"}
