"""A 4-bit base against bitsandbytes, and what its runs save and export."""

import json

import peft
import pytest
import torch
import transformers
from bitsandbytes.functional import dequantize_4bit, quantize_4bit

from model.ops import nf4
from model.ops.kernels import Kernels
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.checkpoint.huggingface.models import random_model
from tests.marks import slow
from tests.training import runs
from tests.training.test_adapters import TOKENS, loaded
from tests.training.test_tuning import JOB
from training.job.resolve import plan_job

WIDE = {"hidden_size": 64, "head_dim": 32, "intermediate_size": 128}
MIXTURE = {**WIDE, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
LORA = ["model.lora.rank=3", "model.lora.targets=[experts,q_proj]"]


def through_bitsandbytes(matrix):
    return dequantize_4bit(*quantize_4bit(matrix, blocksize=64, quant_type="nf4"))


def save_base(folder):
    """The model in `base`, and in `rounded` with the values that bitsandbytes keeps of it."""
    model = random_model("qwen3_moe", **MIXTURE, mlp_only_layers=[1])
    model.save_pretrained(folder / "base")
    for name, weight in model.state_dict().items():
        if "_proj" in name:
            weight.copy_(through_bitsandbytes(weight.flatten(0, -2)).view_as(weight))
    model.save_pretrained(folder / "rounded")
    return model


@pytest.mark.parametrize("compiled", [False, slow(True)])
def test_the_codes_the_scales_and_the_values_are_bitsandbytes(compiled):
    matrix = torch.randn(700, 448, generator=torch.Generator().manual_seed(0))
    matrix[0], matrix[1, :64], matrix[2] = 0, 1e-41, matrix[2].bfloat16()
    levels = torch.tensor(nf4.LEVELS)
    matrix[3, :64] = torch.cat([(levels[1:] + levels[:-1]) / 2, levels, torch.zeros(33)])  # ties
    packed, (codes, state) = nf4.quantize(matrix), quantize_4bit(matrix, quant_type="nf4")
    blocks = packed.view(-1, 9)
    assert torch.equal(blocks[:, :8].view(torch.uint8).flatten(), codes.flatten())
    assert torch.equal(blocks[:, 8].view(torch.float32), state.absmax)
    for dtype in (torch.float32, torch.bfloat16):
        values = Kernels(compiled).dequantize(packed, dtype)
        assert torch.equal(values[2:], through_bitsandbytes(matrix).to(dtype)[2:])


def test_the_loss_and_raw_gradients_are_those_on_the_dequantized_base(tmp_path):
    save_base(tmp_path)
    ours, _ = loaded(tmp_path / "base", *LORA, "model.quantize=nf4")
    plain, _ = loaded(tmp_path / "rounded", *LORA)
    for model in (ours, plain):
        for name in (name for name in model.weights if "lora_B" in name):
            model.weights[name].normal_(0, 0.2, generator=torch.Generator().manual_seed(len(name)))
    assert sum(name.endswith(".nf4") for name in ours.weights) == 4 + 12 + 7
    assert ours.backward(TOKENS) == pytest.approx(plain.backward(TOKENS), rel=1e-6)
    torch.testing.assert_close(ours.gradients, plain.gradients)


def test_a_run_stores_codes_resumes_in_another_shape_and_merges_into_their_values(cli, tmp_path):
    rounded = save_base(tmp_path)
    job = [*JOB, "model.quantize=nf4", "model.lora.targets=[experts]"]
    cli("train", *job, "checkpoint.every=1", "parallel.tp=2", "run.dir=unbroken")
    runs.copy_until(1, tmp_path / "unbroken", tmp_path / "run")
    (tmp_path / "base").rename(tmp_path / "gone")
    cli("resume", "run", "parallel.tp=1", "parallel.dp=2", "train.micro_batch_size=1")
    expected = runs.results(tmp_path / "unbroken")
    assert runs.results(tmp_path / "run") == [pytest.approx(row, rel=2e-5) for row in expected]
    assert "all good" in cli("inspect", "run").stdout
    folder, name = runs.checkpoint(tmp_path / "run", 3), "layers.1.mlp.down_proj.weight"
    shapes = json.loads((folder / "manifest.json").read_text())["shapes"]
    assert name not in shapes and shapes[f"{name}.nf4"] == [64, 18]
    stored = torch.from_numpy(runs.documented_reader()(folder, f"{name}.nf4", "weight"))
    assert torch.equal(stored, nf4.quantize(rounded.state_dict()[f"model.{name}"]))

    cli("export", "run", "merged")
    assert "bitsandbytes" in cli("export", "run", "adapter", "--adapter").stdout
    merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    adapted = peft.PeftModel.from_pretrained(rounded, tmp_path / "adapter").merge_and_unload()
    torch.testing.assert_close(adapted.state_dict(), merged.state_dict())
    refusal = cli("resume", "run", "model.quantize=null", status=2).stderr
    assert "model.quantize is None here, and nf4 there" in refusal


@pytest.mark.system
def test_verify_shrinks_in_whole_blocks(cli):
    job = "model.hidden_size=1536 model.ffn_size=5760 model.num_heads=4 train.seq_len=256"
    output = cli("verify", *job.split(), "parallel.tp=2", "model.lora.rank=2", "model.quantize=nf4")
    assert "Shrunk" in output.stdout and "OK" in output.stdout


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.lora.rank=0", "no layer's matrix is frozen"),
        ("model.ffn_size=96", r"blocks of 64 inputs, and layers.0.mlp.down_proj.weight has 96"),
        ("model.ffn_size=384 model.head_dim=64 parallel.tp=4", r"cut a block(?s:.*)one of 1, 2\."),
        ("train.precision=fp8", "a second time"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        plan_job(
            load_config(["model.lora.rank=2", "model.quantize=nf4", *overrides.split()], "plan")
        )
