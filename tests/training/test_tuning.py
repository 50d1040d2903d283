"""LoRA against peft, and what runs with frozen weights save and export."""

import json
import shutil
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from torch.nn.functional import cross_entropy

from checkpoint.huggingface.config import read_pretrained
from conf.schema import LoraConfig
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.checkpoint.huggingface.models import CASES, random_model
from tests.marks import slow
from tests.one_process import OneProcess, import_weights, random_samples
from tests.training import runs
from training.job.resolve import plan_job

JOB = [
    "model.init_from=base", "data.tokenizer=bytes", "model.lora.rank=3", "train.steps=3",
    "train.seq_len=8", "train.global_batch_size=4", "train.eval_every=0", "optim.lr=0.02",
    "data.sources=[]",
]  # fmt: skip


def base_model(folder, case):
    family, settings, _ = CASES[case]
    random_model(family, **settings).save_pretrained(folder)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")


@pytest.mark.parametrize("targets", [[], ["q_proj", "v_proj"]], ids=["all", "some"])
@pytest.mark.parametrize("case", ["biases", "gemma3-tuned"])
def test_the_loss_and_raw_gradients_are_pefts(tmp_path, case, targets):
    config = peft.LoraConfig(r=3, lora_alpha=5, target_modules=targets or "all-linear")
    theirs = peft.get_peft_model(base_model(tmp_path, case), config)
    ours = OneProcess(
        replace(read_pretrained(tmp_path).architecture, lora=LoraConfig(3, 5, targets))
    )
    import_weights(tmp_path, ours.pieces)
    factors = {
        name.removeprefix("base_model.model.model.").replace(".default", ""): factor
        for name, factor in theirs.named_parameters()
        if factor.requires_grad
    }
    for name, factor in factors.items():
        factor.detach().copy_(ours.weights[name])
    tokens = random_samples(2, 30, 261)[0]
    ids = torch.as_tensor(tokens)
    loss = cross_entropy(theirs(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    assert ours.backward(tokens) == pytest.approx([loss.item()], rel=1e-5)
    expected = {name: factor.grad for name, factor in factors.items()}
    torch.testing.assert_close(ours.gradients, expected, rtol=1e-4, atol=2e-6)
    assert all(grad.any() for grad in expected.values())


@pytest.mark.parametrize("case", ["llama", "gemma3-tuned"], ids=["untied", "tied-scaled-capped"])
def test_the_gradients_of_token_rows_are_pefts(tmp_path, case):
    tokens = random_samples(2, 30, 261)[0]
    tuned = sorted({*tokens[0, :5].tolist(), 260})
    modules = dict.fromkeys(["embed_tokens", "lm_head"], tuned)
    config = peft.LoraConfig(r=3, target_modules=["q_proj"], trainable_token_indices=modules)
    theirs = peft.get_peft_model(base_model(tmp_path, case), config)
    lora = LoraConfig(3, 8, ["q_proj"], tuned)
    ours = OneProcess(replace(read_pretrained(tmp_path).architecture, lora=lora))
    import_weights(tmp_path, ours.pieces)
    trained = {}
    for name, tensor in theirs.named_parameters():
        if "trainable_tokens_delta" in name:
            name = f"{'lm_head' if 'lm_head' in name else 'embedding'}.token_delta"
            tensor.detach().add_(ours.weights[name])
        elif tensor.requires_grad:
            name = name.removeprefix("base_model.model.model.").replace(".default", "")
            tensor.detach().copy_(ours.weights[name])
        else:
            continue
        trained[name] = tensor
    ids = torch.as_tensor(tokens)
    loss = cross_entropy(theirs(ids[:, :-1]).logits.flatten(0, 1), ids[:, 1:].flatten())
    loss.backward()
    assert ours.backward(tokens) == pytest.approx([loss.item()], rel=1e-5)
    expected = {name: tensor.grad for name, tensor in trained.items()}
    torch.testing.assert_close(ours.gradients, expected, rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    "case",
    [
        "qwen2",
        "tied",
        slow("deepseek_v3"),
        *map(slow, ["mixtral", "qwen2_moe", "qwen3_5_moe", "qwen3_next", "gpt_oss", "gemma4_moe"]),
    ],
)
def test_the_merged_export_and_the_adapter_are_one_model(cli, tmp_path, case):
    base = base_model(tmp_path / "base", case)
    tokens = "model.lora.tokens=[32,101,256]"
    cli("train", *JOB, tokens, "parallel.tp=2", "parallel.sequence_parallel=true", "run.dir=run")
    cli("export", "run", "merged")
    assert "names no base" not in cli("export", "run", "adapter", "--adapter").stdout
    ids = torch.as_tensor(random_samples(2, 30, 261)[0])
    before, head = base(ids).logits, base.lm_head.weight.clone()
    merged = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "merged", experts_implementation="eager"
    )
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits, rtol=1e-4, atol=1e-4)
    assert (merged(ids).logits - before).abs().max() > 0.1
    assert (merged.lm_head.weight != head).any(1).nonzero().flatten().tolist() == [32, 101, 256]
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged.state_dict())


def test_frozen_weights_are_written_once_and_each_checkpoint_is_whole(cli, tmp_path):
    base_model(tmp_path / "base", "tied")
    every = ["checkpoint.every=1", "checkpoint.keep=0", "parallel.pp=2", "model.lora.tokens=[32]"]
    cli("train", *JOB, *every, "run.dir=unbroken")
    folders = [runs.checkpoint(tmp_path / "unbroken", step) for step in (1, 2, 3)]
    links = {path.name[5:10]: path.stat().st_nlink for path in folders[2].glob("rank_*")}
    assert links == {"00000": 1, "00001": 1, "00002": 3, "00003": 3}
    kinds = json.loads((folders[2] / "manifest.json").read_text())["kinds"]
    assert all(
        (len(own) == 3) == ("lora" in name or "delta" in name) for name, own in kinds.items()
    )

    runs.copy_until(2, tmp_path / "unbroken", tmp_path / "run")
    shutil.rmtree(runs.checkpoint(tmp_path / "run", 1))
    cli("resume", "run", "parallel.pp=1", "parallel.tp=2")
    expected = runs.results(tmp_path / "unbroken")
    assert runs.results(tmp_path / "run") == [pytest.approx(row, rel=2e-5) for row in expected]
    assert "all good" in cli("inspect", "run").stdout
    refusal = cli("train", *JOB, "model.lora.rank=0", "run.dir=run", status=2).stderr
    assert "model.lora.rank is 0 here, and 3 there" in refusal


@pytest.mark.system
def test_adapters_can_be_added_to_a_checkpoint_in_a_new_run(cli, tmp_path):
    cli(*runs.train("one", "train.exit_at_step=2"))
    assert "without LoRA" in cli("export", "run", "out", "--adapter", status=2).stderr
    assert "has no adapters" in cli(*runs.train("one", "model.lora.rank=2"), status=2).stderr
    tune = runs.train("pp", "model.lora.rank=2", "checkpoint.load=run", "run.dir=tuned")
    assert "Set checkpoint.weights_only=true" in cli(*tune, status=2).stderr
    cli(*tune, "checkpoint.weights_only=true")
    cli("export", "run", "base")
    assert "names no base" in cli("export", "tuned", "adapter", "--adapter").stdout
    cli("export", "tuned", "merged")
    base, merged = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / name)
        for name in ("base", "merged")
    )
    adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")
    torch.testing.assert_close(adapted.merge_and_unload().state_dict(), merged.state_dict())


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.lora.alpha=8", "no effect without LoRA"),
        ("model.lora.rank=2 model.lora.targets=[lm_head]", "matches no linear layer"),
        ("model.lora.rank=2 model.lora.targets=[query]", "matches no parameter"),
        ("model.lora.tokens=[8]", "no effect without LoRA"),
        ("model.lora.rank=2 model.lora.tokens=[257]", "the ids end at 256"),
        ("model.lora.rank=2 model.lora.full_mtp_layers=1", "more than the model's 0"),
        ("model.freeze=[*]", "nothing to train"),
        ("model.lora.rank=2 model.freeze=[layers]", "nothing to train"),
    ],
)
def test_settings_that_cannot_work_are_refused(overrides, words):
    with pytest.raises(UserError, match=words):
        plan_job(load_config(overrides.split(), "plan"))
