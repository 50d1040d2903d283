"""Experts in MXFP4 and in packed int4, against what transformers loads from the same folder."""

import pytest
import torch
import transformers
from compressed_tensors.compressors import pack_to_int32
from safetensors.torch import save_file

from checkpoint.huggingface import weights
from model.pieces import Piece
from support.errors import UserError
from tests.checkpoint.huggingface.models import CASES, assert_same_function, edit_json, random_model
from tests.checkpoint.huggingface.test_export import weights_in
from tests.checkpoint.huggingface.test_import import imported, rewrite
from tests.one_process import import_weights

INT4 = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group", "group_size": 16}
PACKED = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": INT4}},
}


def in_mxfp4(folder):
    """Returns the model that transformers makes of it."""
    settings = CASES["gpt_oss"][1] | {"intermediate_size": 96, "hidden_size": 64}
    random_model("gpt_oss", **settings).save_pretrained(folder)
    tensors = {name: each.clone() for name, each in weights_in(folder).items()}
    torch.manual_seed(0)
    for name in [name for name in tensors if name.endswith("_proj")]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = experts, outputs, inputs // 32
        tensors[f"{name}_blocks"] = torch.randint(256, (*blocks, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 123, blocks, dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config={"quant_method": "mxfp4"})
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        quantization_config=transformers.Mxfp4Config(dequantize=True),
        dtype=torch.float32,
        experts_implementation="eager",
    ).float()


def in_int4(folder):
    """Returns the model that it stands for. compressed-tensors itself packs the values."""
    settings = CASES["deepseek_v3"][1] | {"moe_intermediate_size": 48}
    random_model("deepseek_v3", **settings).save_pretrained(folder)
    tensors, packed = {name: each.clone() for name, each in weights_in(folder).items()}, {}
    torch.manual_seed(0)
    for name in [name for name in tensors if ".experts." in name]:
        rows, columns = tensors[name].shape
        values = torch.randint(-8, 8, (rows, columns), dtype=torch.int8)
        scales = (torch.rand(rows, columns // 16) / 20).bfloat16()
        tensors[name] = values * scales.float().repeat_interleave(16, 1)
        packed[f"{name}_packed"] = pack_to_int32(values, 4).contiguous()
        packed |= {f"{name}_scale": scales, f"{name}_shape": torch.tensor([rows, columns])}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    meant = transformers.AutoModelForCausalLM.from_pretrained(
        folder, experts_implementation="eager"
    )
    others = {name: each for name, each in tensors.items() if ".experts." not in name}
    (folder / "model.safetensors").unlink()  # which that model has mapped
    save_file(others | packed, folder / "model.safetensors")
    edit_json(folder / "config.json", quantization_config=PACKED)
    return meant


@pytest.mark.parametrize("quantize", [in_mxfp4, in_int4])
def test_the_model_is_what_its_files_stand_for_and_a_rank_reads_its_slices(
    tmp_path, monkeypatch, quantize
):
    theirs = quantize(tmp_path)
    assert_same_function(ours := imported(tmp_path), theirs)

    read, elements = weights._TensorFiles._read_stored, []

    def counting(*arguments):
        elements.append((values := read(*arguments)).nbytes)
        return values

    monkeypatch.setattr(weights._TensorFiles, "_read_stored", counting)
    names = [f"layers.1.mlp.experts.3.{kind}_proj.weight" for kind in ("gate", "up", "down")]
    meant = {name: ours.weights[name][5:9, 13:-3] for name in names}
    pieces = [Piece(name, (5, 13), torch.empty(part.shape)) for name, part in meant.items()]
    import_weights(tmp_path, pieces)
    assert all(torch.equal(piece.tensor, meant[piece.name]) for piece in pieces)
    assert sum(elements) < 2 * sum(part.numel() for part in meant.values())


DOWN, UP = "model.layers.0.mlp.experts.down_proj", "model.layers.1.mlp.experts.0.up_proj.weight"


@pytest.mark.parametrize(
    ("quantize", "change", "words"),
    [
        (in_mxfp4, lambda t: t.pop(f"{DOWN}_scales"), "lack .*down_proj_scales"),
        (in_mxfp4, lambda t: t.update({DOWN: torch.ones(5, 96, 64)}), "has both"),
        (in_int4, lambda t: t.update({f"{UP}_scale": torch.ones(48, 1)}), "_scale has the shape"),
        (in_int4, lambda t: t.update({f"{UP}_zero_point": torch.ones(1)}), "no place for .*zero"),
    ],
)
def test_what_does_not_belong_together_is_named(tmp_path, quantize, change, words):
    quantize(tmp_path)
    rewrite(tmp_path, change)
    with pytest.raises(UserError, match=words):
        imported(tmp_path)
