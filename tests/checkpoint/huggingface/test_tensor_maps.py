"""Parameters that are parts of published tensors: fused, stacked, transposed or quantized."""

from dataclasses import replace
from typing import ClassVar

import pytest
import torch
from safetensors.torch import save_file

from checkpoint.huggingface.config import read_pretrained
from checkpoint.huggingface.export import export
from checkpoint.huggingface.weights import fetch_weights
from model.families import Catalog
from model.families.mistral import Mistral
from model.families.qwen import Qwen3Moe
from model.families.tensors import TensorSlice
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
from tests.one_process import OneProcess, import_weights, random_samples

STACK = "model.layers.0.mlp.experts.gate_up_proj"


def with_fused_experts(folder, case):
    family, settings, _ = CASES[case]
    model = random_model(family, **settings)
    model.save_pretrained(folder, save_original_format=False)
    assert any(name.endswith("experts.gate_up_proj") for name in weights_in(folder))
    return model


@pytest.mark.parametrize("case", ["mixtral", "qwen2_moe", "qwen3_moe", "deepseek_v3", "glm4_moe"])
def test_fused_experts_are_imported(tmp_path, case):
    theirs = with_fused_experts(tmp_path, case)
    assert_same_function(imported(tmp_path), theirs)


def test_a_rank_reads_its_slice_of_a_fused_and_quantized_expert(tmp_path):
    with_fused_experts(tmp_path, "qwen3_moe")
    tensors = {name: each.clone() for name, each in weights_in(tmp_path).items()}
    low = tensors[STACK] = tensors[STACK].to(torch.float8_e4m3fn)
    scales = tensors[f"{STACK}_scale_inv"] = torch.arange(1.0, 1 + 5 * 3 * 11).view(5, 3, 11)
    save_file(tensors, tmp_path / "model.safetensors")
    fp8 = {"quant_method": "fp8", "weight_block_size": [5, 3]}
    edit_json(tmp_path / "config.json", quantization_config=fp8)
    meant = by_our_names({STACK: low.float() * scales.kron(torch.ones(1, 5, 3))[:, :14, :32]})
    pieces = [Piece(name, (2, 4), torch.empty(5, 27)) for name in meant]
    import_weights(fetch_weights(tmp_path, architecture_of("qwen3_moe")), pieces)
    assert all(torch.equal(piece.tensor, meant[piece.name][2:, 4:31]) for piece in pieces)


def test_experts_in_both_forms_are_refused(tmp_path):
    with_fused_experts(tmp_path, "qwen3_moe")
    tensors = {name: each.clone() for name, each in weights_in(tmp_path).items()}
    tensors["model.layers.0.mlp.experts.0.up_proj.weight"] = torch.ones(7, 32)
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(UserError, match=r"no place for .*experts\.0\.up_proj"):
        imported(tmp_path)


class Phi3(Mistral):
    """A Mistral that is published with its queries, keys and values, and its gate and up, fused."""

    name = "phi3"
    stand_ins = ()
    classes: ClassVar = {"phi3": "Phi3ForCausalLM"}

    def write(self, model):
        return super().write(model) | {"pad_token_id": None}

    def map_tensors(self, model, shapes, stored):
        tensors = super().map_tensors(model, shapes, stored)
        for layer in range(model.num_layers):
            for module, fused in (("self_attn", ["q", "k", "v"]), ("mlp", ["gate", "up"])):
                path, start = f"layers.{layer}.{module}", 0
                names = [f"{path}.{kind}_proj.weight" for kind in fused]
                whole = f"model.{path}.{'qkv' if 'q' in fused else 'gate_up'}_proj.weight"
                shape = sum(tensors[name].shape[0] for name in names), model.hidden_size
                for name in names:
                    rows = range(start, start := start + tensors[name].shape[0])
                    tensors[name] = TensorSlice(whole, shape, rows=rows)
        return tensors


class StackedQwen(Qwen3Moe):
    def map_tensors(self, model, shapes, stored):
        return super().map_tensors(model, shapes, [STACK, STACK.replace("gate_up", "down")])


class InterleavedQwen(StackedQwen):
    """Stores its experts as gpt-oss does, and keys and values head by head."""

    def map_tensors(self, model, shapes, stored):
        tensors = super().map_tensors(model, shapes, stored)
        for name, part in tensors.items():
            if part.in_stack:
                count, outputs, inputs = part.shape
                rows = part.rows and range("up_proj" in name, outputs, 2)
                tensors[name] = part._replace(
                    shape=(count, inputs, outputs), rows=rows, transposed=True
                )
        rows = torch.arange(2 * model.num_kv_heads * model.head_dim).view(-1, 2, model.head_dim)
        for kind, own in zip("kv", rows.unbind(1), strict=True):
            part = TensorSlice("kv", (rows.numel(), model.hidden_size), rows=own.flatten().tolist())
            tensors[f"layers.0.self_attn.{kind}_proj.weight"] = part
        return tensors


def exported(tmp_path, architecture, family):
    architecture = replace(architecture, catalog=Catalog({family.name: family}))
    ours, manifest = saved(tmp_path, architecture)
    manifest = replace(manifest, state=replace(manifest.state, architecture=architecture))
    export(manifest, tmp_path / "out", torch.float32, 10**9)
    return ours


def test_a_family_with_fused_matrices_is_exported_and_imported(tmp_path):
    ours = exported(tmp_path, replace(BASE, family="phi3"), Phi3())
    tokens = random_samples(2, 12, 261)[0]
    logits = loaded(tmp_path / "out")(torch.as_tensor(tokens[:, :-1])).logits
    torch.testing.assert_close(ours.logits(tokens), logits, rtol=1e-4, atol=1e-4)
    catalog = ours.architecture.catalog
    again = OneProcess(read_pretrained(tmp_path / "out", catalog).architecture)
    import_weights(fetch_weights(tmp_path / "out", again.architecture), again.pieces, catalog)
    torch.testing.assert_close(again.weights, ours.weights, rtol=0, atol=0)


def test_a_family_with_stacked_experts_is_exported(tmp_path):
    ours = exported(tmp_path, architecture_of("qwen3_moe"), StackedQwen())
    assert weights_in(tmp_path / "out")[STACK].shape == (5, 14, 32)
    assert_same_function(ours, loaded(tmp_path / "out"))


def test_interleaved_and_transposed_matrices_are_exported_and_read_in_slices(tmp_path):
    ours = exported(tmp_path, architecture_of("qwen3_moe"), InterleavedQwen())
    model, weights, files = ours.architecture, ours.weights, weights_in(tmp_path / "out")
    gate, up, down = (f"layers.0.mlp.experts.3.{n}_proj.weight" for n in ("gate", "up", "down"))
    key, value = (f"layers.0.self_attn.{kind}_proj.weight" for kind in "kv")
    assert torch.equal(files[STACK][3, :, ::2], weights[gate].T)
    assert torch.equal(files[STACK][3, :, 1::2], weights[up].T)
    assert torch.equal(files[STACK.replace("gate_up", "down")][3], weights[down].T)
    by_head = files["kv"].unflatten(0, (model.num_kv_heads, 2, -1))
    assert torch.equal(by_head[:, 1].flatten(0, 1), weights[value])

    meant = {name: weights[name][2:-1, 1:5] for name in (gate, up, down, key, value)}
    pieces = [Piece(name, (2, 1), torch.empty(part.shape)) for name, part in meant.items()]
    import_weights(fetch_weights(tmp_path / "out", model), pieces, model.catalog)
    assert all(torch.equal(piece.tensor, meant[piece.name]) for piece in pieces)
