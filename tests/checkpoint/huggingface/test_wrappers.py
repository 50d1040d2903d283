"""Text models inside multimodal ones, and other folders whose export must be their kind again."""

import json
import re
import shutil
from copy import deepcopy

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy

from tests.checkpoint import runs
from tests.checkpoint.huggingface.models import (
    CASES,
    FULL,
    LINEAR,
    SHAPE,
    assert_same_function,
    assert_same_on_packed_documents,
    edit_json,
    random_model,
    randomize,
)
from tests.checkpoint.huggingface.test_export import loaded, weights_in
from tests.checkpoint.huggingface.test_import import imported
from tests.marks import slow
from tests.one_process import random_samples

VISION = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_VISION = {
    "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32,
    "num_position_embeddings": 4, "patch_size": 2,
}  # fmt: skip
GEMMA4_VISION = VISION | {
    "num_key_value_heads": 2, "head_dim": 8, "patch_size": 2, "position_embedding_size": 4,
    "use_clipped_linears": True,  # whose bounds have no dimension
}  # fmt: skip
FOR_IMAGES = {"mrope_section": [1, 1, 0], "mrope_interleaved": True}
WRAPPERS = {  # the text model's case, and the wrapper's own settings
    "gemma3": (
        "gemma3-tuned",
        {"vision_config": VISION | {"image_size": 8, "patch_size": 2}, "mm_tokens_per_image": 4},
    ),
    "gemma4": ("gemma4_moe", {"vision_config": GEMMA4_VISION}),
    "gemma4_unified": (
        "gemma4",
        {"vision_config": {"patch_size": 2, "mm_embed_dim": 16, "mm_posemb_size": 4}},
    ),
    "qwen3_5": ("qwen3_5", {"vision_config": QWEN_VISION, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", {"vision_config": QWEN_VISION}),
    "kimi_k25": (
        "deepseek_v3",
        {"vision_config": VISION, "projection_hidden_size": 16, "tie_word_embeddings": False},
    ),
}
JOB = [
    "model.init_from=source", "data.tokenizer=bytes", "data.sources=[]", "train.steps=1",
    "train.seq_len=8", "train.global_batch_size=4", "train.eval_every=0", "run.dir=run",
]  # fmt: skip


def multimodal(folder, kind):
    case, settings = WRAPPERS[kind]
    text = deepcopy(SHAPE | CASES[case][1]) | {"pad_token_id": 0}
    if "qwen" in kind:
        text["rope_parameters"] = {"rope_type": "default", "rope_theta": 500.0, **FOR_IMAGES}
    config = transformers.AutoConfig.for_model(kind, text_config=text, **deepcopy(settings))
    model = transformers.AutoModelForImageTextToText.from_config(
        config, experts_implementation="eager"
    )
    randomize(model.state_dict(), kind)
    model.save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 8, "auto_map": {"A": "code.A"}}')
    model.get_input_embeddings().padding_idx = None  # or that row would get no gradient
    return model.eval()


def loaded_whole(folder):
    model, report = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, output_loading_info=True, experts_implementation="eager", dtype=torch.float32
    )
    assert not any(report.values()), report
    model.get_input_embeddings().padding_idx = None
    return model


def change_tensors(folder, change):
    tensors = change({name: each.clone() for name, each in weights_in(folder).items()})
    (folder / "model.safetensors").unlink()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.mark.parametrize("kind", WRAPPERS)
def test_the_text_model_is_imported(tmp_path, kind):
    theirs = multimodal(tmp_path, kind)
    assert_same_function(ours := imported(tmp_path), theirs)
    assert_same_on_packed_documents(ours, theirs)


@pytest.mark.parametrize("kind", [slow(kind, unless=kind == "kimi_k25") for kind in WRAPPERS])
def test_the_export_is_the_wrapper_again_although_the_source_is_gone(cli, tmp_path, kind):
    before = multimodal(source := tmp_path / "source", kind).state_dict()
    change_tensors(source, lambda all: {n: t.bfloat16() for n, t in all.items()})
    config = config_of(source)
    cli("train", *JOB, "parallel.pp=2", "optim.lr=0.01", "optim.warmup_steps=0")
    shutil.rmtree(source)
    cli("resume", "run", "train.steps=2", "parallel.pp=1", "parallel.layout=even")
    cli("export", "run", out := tmp_path / "out", "--max-shard-size=20KB")

    theirs, stored = loaded_whole(out), weights_in(out)
    assert_same_function(imported(out), theirs)
    for name, tensor in theirs.state_dict().items():
        if "language_model" not in name and "lm_head" not in name:
            assert torch.equal(tensor, before[name].bfloat16().float()), name
        elif name.endswith("proj.weight"):
            assert not torch.equal(tensor, before[name].bfloat16().float()), name
    assert {t.dtype for n, t in stored.items() if "vis" in n} == {torch.bfloat16}
    assert not any(".blocks." in name for name in stored if "language_model" in name)
    now = config_of(out)
    assert all(now[key] == config[key] for key in ("model_type", "architectures", "vision_config"))
    if "qwen" in kind:
        assert now["text_config"]["rope_parameters"].items() >= FOR_IMAGES.items()
    assert json.loads((out / "preprocessor_config.json").read_text()) == {"size": 8}


@pytest.mark.parametrize("kind", ["qwen3_5", slow("gemma3"), slow("gemma4")])
def test_an_adapter_loads_onto_the_wrapper(cli, tmp_path, kind):
    base = multimodal(tmp_path / "source", kind)
    cli(
        "train", *JOB, "model.lora.rank=2", "optim.lr=0.05", "optim.warmup_steps=0", "parallel.tp=2"
    )
    cli("export", "run", "merged")
    cli("export", "run", "adapter", "--adapter")
    ids = torch.as_tensor(random_samples(2, 30, 261)[0])
    before, merged = base(ids).logits, loaded_whole(tmp_path / "merged")(ids).logits
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(input_ids=ids).logits
    torch.testing.assert_close(adapted, merged, rtol=1e-4, atol=1e-4)
    assert (merged - before).abs().max() > 0.05


@pytest.mark.parametrize("split", ["parallel.tp=2", slow("parallel.dp=2 parallel.shard=full")])
def test_what_qwen_publishes_in_fp32_is_never_rounded(cli, tmp_path, split):
    multimodal(tmp_path / "source", "qwen3_5")
    lora = ["model.lora.rank=2", "train.precision=bf16", "train.micro_batch_size=2"]
    cli("train", *JOB, *lora, *split.split())
    cli("export", "run", "out", "--dtype=bfloat16")
    before, after = weights_in(tmp_path / "source"), weights_in(tmp_path / "out")
    exact = [name for name in after if after[name].dtype == torch.float32 and "visual" not in name]
    assert sorted(name.partition("linear_attn.")[2] for name in exact) == ["A_log", "norm.weight"]
    assert all(torch.equal(after[name], before[name]) for name in exact)
    assert config_of(tmp_path / "out")["text_config"]["pad_token_id"] is None


@pytest.mark.system
def test_the_carried_tensors_are_linked_checked_and_passed_on(cli, tmp_path):
    multimodal(tmp_path / "source", "gemma3")
    cli("train", *JOB, "train.steps=2", "checkpoint.every=1")
    first, second = sorted(tmp_path.glob("run/checkpoints/*/carried.safetensors"))
    assert first.samefile(second)
    branch = ["checkpoint.load=run", "checkpoint.weights_only=true", "run.dir=branch"]
    cli("train", *JOB[1:], *branch)
    (passed_on,) = tmp_path.glob("branch/checkpoints/*/carried.safetensors")
    assert passed_on.read_bytes() == first.read_bytes()
    runs.flip_byte(first)
    for command in (["export", "run", "out"], ["inspect", "run"], ["train", *JOB, "train.steps=3"]):
        ended = cli(*command, status=None)
        assert ended.status and "carried.safetensors fails its checksum" in ended.stderr


@pytest.mark.parametrize("fused", [False, True])
def test_qwens_multi_token_layer_is_imported(tmp_path, fused):
    main, parts = with_mtp_layer(tmp_path, fused)
    ours, tokens = imported(tmp_path), random_samples(2, 12, 261)[0]
    ids, last = torch.as_tensor(tokens), main.model.layers.pop(2)
    state = main.model(ids[:, :-1], use_cache=False).last_hidden_state

    def normed(name, x):
        return torch.rms_norm(x, (32,), 1 + parts[f"mtp.{name}.weight"], 1e-6)

    ahead = normed("pre_fc_norm_embedding", main.model.embed_tokens(ids[:, 1:-1]))
    joined = torch.cat([ahead, normed("pre_fc_norm_hidden", state[:, :-1])], 2)
    rotations = main.model.rotary_emb(state, torch.arange(11).expand(3, 2, -1))
    deeper = normed("norm", last(joined @ parts["mtp.fc.weight"].T, rotations))
    losses = [
        cross_entropy(main.lm_head(each).flatten(0, 1), ids[:, depth + 1 :].flatten())
        for depth, each in enumerate([state, deeper])
    ]
    (losses[0] + 0.4 * losses[1]).backward()
    assert ours.backward(tokens, mtp_loss_weight=0.4) == pytest.approx([x.item() for x in losses])
    expected = {
        "mtp.0.proj.weight": parts["mtp.fc.weight"].grad,
        "mtp.0.output_norm.weight": parts["mtp.norm.weight"].grad,
        "mtp.0.layer.self_attn.q_proj.weight": last.self_attn.q_proj.weight.grad,
        "mtp.0.layer.mlp.experts.1.down_proj.weight": last.mlp.experts.down_proj.grad[1],
        "norm.weight": main.model.norm.weight.grad,
    }
    found = {name: ours.gradients[name] for name in expected}
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=2e-6)


def with_mtp_layer(folder, fused=False):
    """Files as Qwen's. Returns a model whose third layer is that one, and what joins it on."""
    kind, settings, _ = CASES["qwen3_5_moe"]
    deeper = {"num_hidden_layers": 3, "layer_types": [FULL, LINEAR, FULL]}
    model = random_model(kind, **settings | deeper)
    model.save_pretrained(folder, save_original_format=not fused)
    norms = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"]
    parts = {f"mtp.{name}.weight": torch.empty(32) for name in norms}
    parts["mtp.fc.weight"] = torch.empty(32, 64)
    randomize(parts, kind)

    def moved(name):
        return re.sub(r"model\.(language_model\.)?layers\.2\.", "mtp.layers.0.", name)

    change_tensors(folder, lambda all: {moved(name): t for name, t in all.items()} | parts)
    shallow = {"num_hidden_layers": 2, "layer_types": [FULL, LINEAR], "mtp_num_hidden_layers": 1}
    edit_json(folder / "config.json", **shallow)
    return model, {name: each.requires_grad_() for name, each in parts.items()}


@pytest.mark.parametrize("layout", ["EttL", slow("EttmL"), slow("EttmmL")])
def test_qwens_multi_token_layer_is_exported_whether_it_trains_or_not(cli, tmp_path, layout):
    with_mtp_layer(tmp_path / "source")
    cli("train", *JOB, "optim.lr=0", f"parallel.layout={layout}")
    assert ("Left out: 1 multi-token" in cli("export", "run", "out").stdout) == ("mm" in layout)
    before, after = (
        {name: each for name, each in weights_in(tmp_path / own).items() if "mtp." in name}
        for own in ("source", "out")
    )
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert len(after) > 20 and config_of(tmp_path / "out")["mtp_num_hidden_layers"] == 1


@pytest.mark.system
def test_glm_flash_is_a_deepseek_and_keeps_its_own_type(cli, tmp_path):
    kinds = {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "dense", "sparse"]}
    theirs = random_model("glm4_moe_lite", **CASES["deepseek_v3"][1] | kinds)
    theirs.save_pretrained(tmp_path / "source")
    ours = imported(tmp_path / "source")
    assert ours.architecture.family == "deepseek_v3"
    assert_same_function(ours, theirs)
    cli("train", *JOB, "optim.lr=0")
    cli("export", "run", "out")
    again = loaded(tmp_path / "out")
    assert type(again) is type(theirs)
    assert_same_function(ours, again)
