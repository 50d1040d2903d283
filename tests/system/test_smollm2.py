"""The whole way of a published model: from the Hub, through a pipeline, back to transformers."""

import json
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from data.stream import TrainingStream
from pipeloom.settings.overrides import load_config
from training.job.resolve import resolve_job

pytestmark = [pytest.mark.system, pytest.mark.timeout(2400)]

NAME = "HuggingFaceTB/SmolLM2-135M"
RUN = ["+experiment=smollm2_pp2", "train.device=cpu", "train.precision=fp32", "wandb.mode=disabled"]


def first_batch():
    job = resolve_job(load_config(RUN, "train"))
    train = job.config.train
    stream = TrainingStream(job.corpus, train.seq_len, train.global_batch_size, train.seed, 0, 1)
    tokens = torch.as_tensor(stream.next().tokens)
    stream.close()
    return tokens


@torch.no_grad()
def loss_of(model, tokens):
    return model(tokens, labels=tokens).loss.item()


def test_smollm2_is_continued_and_exported(start, tmp_path, monkeypatch):
    def run(*arguments):
        finished = start(*arguments).finish(timeout=1800)
        assert finished.status == 0, finished.output
        return finished.stdout

    monkeypatch.chdir(tmp_path)
    tokens = first_batch()
    original = loss_of(AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32), tokens)
    before = json.loads(run("eval", *RUN).splitlines()[-1])["loss"]
    run("train", *RUN, "run.dir=run")
    metrics = list(map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines()))
    print(f"first loss {metrics[0]['loss']:.7f}, transformers' {original:.7f}")
    print(f"validation loss {before:.4f} -> {metrics[-1]['val_loss']:.4f}")
    assert metrics[0]["loss"] == pytest.approx(original, abs=1e-4)
    assert metrics[-1]["val_loss"] < before - 0.05

    run("export", "run", "out", "--max-shard-size", "200MB")
    shutil.rmtree(tmp_path / "run")
    model, tokenizer = (
        kind.from_pretrained(tmp_path / "out") for kind in (AutoModelForCausalLM, AutoTokenizer)
    )
    assert loss_of(model, tokens) < original
    prompt = "The capital of France is"
    assert tokenizer(prompt).input_ids == AutoTokenizer.from_pretrained(NAME)(prompt).input_ids
    generated = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=20)
    text = tokenizer.decode(generated[0])
    print(text)
    assert text.startswith(prompt) and len(text.removeprefix(prompt).split()) >= 3
