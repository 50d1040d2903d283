"""What only models with experts bring: published multi-token layers, fp8 files, routers' biases."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers.modeling_layers import MtpModel

from checkpoint.huggingface.config import export_config, read_pretrained
from checkpoint.huggingface.export import export
from checkpoint.huggingface.weights import fetch_weights
from conf.schema import MoeShape
from model.balance import BIAS
from model.pieces import Piece
from support.errors import UserError
from tests.checkpoint.huggingface.models import (
    BASE,
    CASES,
    architecture_of,
    assert_same_function,
    by_our_names,
    edit_json,
    random_model,
)
from tests.checkpoint.huggingface.test_export import loaded, saved, weights_in
from tests.checkpoint.huggingface.test_import import imported
from tests.one_process import import_weights, random_samples
from tests.training.runs import results

OUR_PARTS = {
    "enorm": "embedding_norm", "hnorm": "hidden_norm", "eh_proj": "proj", "mtp_block": "layer",
    "post_norm": "output_norm",
}  # fmt: skip
SMALL_JOB = ["train.steps=1", "train.seq_len=8", "train.global_batch_size=4", "train.eval_every=0"]


def with_mtp_layers(folder, case, depths=2):
    """Files as DeepSeek's: the decoder layers after the last, with what joins them to it."""
    family, settings, _ = CASES[case]
    random_model(family, **settings, num_hidden_layers=2 + depths).save_pretrained(folder)
    tensors, generator = load_file(folder / "model.safetensors"), torch.Generator().manual_seed(1)
    for layer in (f"model.layers.{2 + depth}" for depth in range(depths)):
        for norm in ("enorm", "hnorm", "shared_head.norm"):
            tensors[f"{layer}.{norm}.weight"] = torch.rand(32, generator=generator) + 0.5
        tensors[f"{layer}.eh_proj.weight"] = 0.2 * torch.randn(32, 64, generator=generator)
        tensors[f"{layer}.embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
        tensors[f"{layer}.shared_head.head.weight"] = tensors["lm_head.weight"]
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    edit_json(folder / "config.json", num_hidden_layers=2, num_nextn_predict_layers=depths)


def assert_same_at_each_depth(ours, folder):
    main = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    main._keys_to_ignore_on_load_unexpected = [r"model\.layers\.[23]\..*"]  # it expects 61 layers
    deeper = MtpModel.from_pretrained(main)
    tokens = random_samples(2, 12, 261)[0]
    ids = torch.as_tensor(tokens)
    states = [main.model(ids[:, :-1]).last_hidden_state]
    for depth in (1, 2):
        ahead = ids[:, depth:-1]
        positions = torch.arange(ahead.shape[1]).expand(2, -1)
        states.append(deeper.forward_layer(depth - 1, states[-1][:, :-1], positions, None, ahead))
    losses = [
        cross_entropy(main.lm_head(state).flatten(0, 1), ids[:, depth + 1 :].flatten())
        for depth, state in enumerate(states)
    ]
    (losses[0] + 0.2 * sum(losses[1:])).backward()

    assert ours.backward(tokens, mtp_loss_weight=0.4) == pytest.approx([x.item() for x in losses])
    expected = {name: each.grad for name, each in main.named_parameters()}
    for name, each in deeper.layers.named_parameters():
        depth, part, rest = name.split(".", 2)
        expected[f"mtp.{depth}.{OUR_PARTS[part]}.{rest}"] = each.grad
    torch.testing.assert_close(ours.gradients, by_our_names(expected), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize("case", ["deepseek_v3", "glm4_moe"])
def test_published_mtp_layers_are_imported(tmp_path, case):
    with_mtp_layers(tmp_path, case)
    assert_same_at_each_depth(imported(tmp_path), tmp_path)


@pytest.mark.parametrize("case", ["deepseek_v3", "glm4_moe"])
def test_mtp_layers_are_exported_as_published(tmp_path, case):
    ours, manifest = saved(tmp_path, replace(architecture_of(case), mtp_layers=2))
    assert not export(manifest, tmp_path / "out", torch.float32, 50_000).notices
    assert_same_at_each_depth(ours, tmp_path / "out")
    with_mtp_layers(tmp_path / "published", case)
    assert weights_in(tmp_path / "out").keys() == weights_in(tmp_path / "published").keys()


@pytest.mark.system
def test_a_run_takes_the_published_mtp_layers_unless_its_layout_has_none(cli, tmp_path):
    with_mtp_layers(tmp_path / "source", "glm4_moe", depths=1)
    job = ["train", "model.init_from=source", "data.tokenizer=bytes", "data.sources=[]", *SMALL_JOB]
    cli(*job, "optim.lr=0", "run.dir=run")
    assert "mtp_loss" in results(tmp_path / "run")[0]
    cli("export", "run", "out")
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(tmp_path / "source"))
    assert "1 left out" in cli(*job, "parallel.layout=EttL", "run.dir=other").stdout
    assert results(tmp_path / "other")[0]["loss"] == results(tmp_path / "run")[0]["loss"]


def quantized(folder, block):
    """Gives what the files then stand for. No block divides a matrix."""
    tensors, meant = load_file(folder / "model.safetensors"), {}
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if "_proj" in name]:
        low = tensors[name] = tensors[name].to(torch.float8_e4m3fn)
        grid = [len(range(0, length, size)) for length, size in zip(low.shape, block, strict=True)]
        scales = tensors[f"{name}_scale_inv"] = torch.rand(grid, generator=generator) + 0.5
        meant[name] = low.float() * scales.kron(torch.ones(block))[: low.shape[0], : low.shape[1]]
    save_file({name: each.clone() for name, each in tensors.items()}, folder / "model.safetensors")
    fp8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=fp8, model_type="kimi_k2")
    return meant


@pytest.mark.system
def test_block_scaled_fp8_is_read_in_any_slices_and_exported_plain(cli, tmp_path):
    random_model("deepseek_v3", **CASES["deepseek_v3"][1]).save_pretrained(
        source := tmp_path / "in"
    )
    meant = quantized(source, [5, 3])
    name = "layers.1.self_attn.kv_a_proj_with_mqa.weight"
    import_weights(source, [piece := Piece(name, (3, 4), torch.empty(9, 27))])
    assert torch.equal(piece.tensor, meant[f"model.{name}"][3:12, 4:31])
    import_weights(source, [frozen := piece._replace(tensor=piece.tensor.bfloat16())])
    assert torch.equal(frozen.tensor, piece.tensor.bfloat16())

    job = [
        "model.init_from=in",
        "data.tokenizer=bytes",
        "data.sources=[]",
        "optim.lr=0",
        "parallel.tp=2",
    ]
    cli("train", *job, *SMALL_JOB, "parallel.ep=2", "run.dir=run")
    cli("export", "run", "out")
    exported = weights_in(tmp_path / "out")
    assert all(torch.equal(exported[name], weight) for name, weight in meant.items())
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    assert_same_function(imported(source), loaded(tmp_path / "out"))


def test_fp8_without_its_scales_is_refused(tmp_path):
    random_model().save_pretrained(tmp_path)
    quantized(tmp_path, [5, 3])
    fp8 = {"quant_method": "fp8", "weight_block_size": [4, 3]}
    edit_json(tmp_path / "config.json", model_type="llama", quantization_config=fp8)
    with pytest.raises(UserError, match="weight_scale_inv has the shape"):
        fetch_weights(tmp_path, BASE)
    edit_json(tmp_path / "config.json", quantization_config=...)
    with pytest.raises(UserError, match=r"no place for .*weight_scale_inv"):
        fetch_weights(tmp_path, BASE)


@pytest.mark.parametrize(
    ("case", "changes"),
    [
        ("mixtral", {"router_jitter_noise": 0.1}),
        ("qwen3_moe", {"num_experts_per_tok": 6}),
        ("deepseek_v3", {"topk_method": "greedy"}),
        ("deepseek_v3", {"n_group": 3}),
        ("deepseek_v3", {"qk_rope_head_dim": 3}),
    ],
)
def test_a_router_that_would_compute_something_else_is_refused(tmp_path, case, changes):
    family, settings, _ = CASES[case]
    random_model(family, **settings).config.save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(UserError, match=next(iter(changes))):
        read_pretrained(tmp_path)


@pytest.mark.parametrize(("family", "written"), [("llama", "mixtral"), ("qwen3", "qwen3_moe")])
def test_a_dense_family_with_experts_is_written_as_its_mixture(tmp_path, family, written):
    ours, manifest = saved(tmp_path, replace(BASE, family=family, moe=MoeShape(4, 2, 6)))
    export(manifest, tmp_path / "out", torch.float32, 1 << 30)
    assert loaded(tmp_path / "out").config.model_type == written
    assert_same_function(ours, loaded(tmp_path / "out"))


def test_groups_of_one_expert_are_written_as_none(tmp_path):
    moe = MoeShape(4, 2, 8, 8, groups=4, top_groups=4)
    ours, manifest = saved(tmp_path, replace(architecture_of("deepseek_v3"), moe=moe))
    export(manifest, tmp_path / "out", torch.float32, 1 << 30)
    assert_same_function(ours, loaded(tmp_path / "out"))


@pytest.mark.parametrize(
    ("moe", "words"),
    [(MoeShape(1, 1, 8, 8), "two experts"), (MoeShape(4, 2, 8, 8, dense_layers=2), "multi-token")],
)
def test_a_mixture_that_transformers_cannot_run_is_not_exported(moe, words):
    with pytest.raises(UserError, match=words):
        export_config(replace(architecture_of("deepseek_v3"), moe=moe, mtp_layers=1), 64)


def test_a_bias_is_exported_in_fp32_or_not_at_all(cli, tmp_path):
    ours, manifest = saved(tmp_path, architecture_of("glm4_moe"))
    export(manifest, tmp_path / "out", torch.bfloat16, 1 << 30)
    name = f"layers.1.mlp.gate.{BIAS}"
    assert torch.equal(weights_in(tmp_path / "out")[f"model.{name}"], ours.weights[name])

    job = ["model.num_layers=1", "model.moe.experts=4", "model.moe.bias_rate=0.1", "run.dir=run"]
    assert "cannot be exported" in cli("train", *job, *SMALL_JOB).stdout
    assert "bias_rate has moved" in cli("export", "run", "refused", status=2).stderr
