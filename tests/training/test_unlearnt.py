"""Which rows and layers train beside LoRA by default."""

import json
import os
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from pipeloom.settings.overrides import load_config
from support.errors import UserError
from tests.checkpoint.huggingface.models import random_model
from tests.checkpoint.huggingface.test_carried import saved
from training.job.resolve import resolve_job

WORDS = ["?", "<eot>", "<start>", "<end>", "<spare>", "<other>", "user", "assistant", "a", "b"]
START, END, SPARE = 2, 3, 4
TEMPLATE = (
    "{% for m in messages %}<start> {{ m.role }} {{ m.content }} <end> {% endfor %}"
    "{% if add_generation_prompt %}<start> assistant {% endif %}"
)
JOB = ["model.init_from=base", "data.sources=[chats.jsonl]", "model.lora.rank=2", "run.dir=run"]


def tokenizer(folder, *more):
    backend = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens([*WORDS[1:6], *more])
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eot>", chat_template=TEMPLATE
    ).save_pretrained(folder)


def base(alike=(), matrix="lm_head", rows=10, tied=False):
    model = random_model(vocab_size=rows, tie_word_embeddings=tied)
    weight = model.get_submodule(matrix).weight.detach()
    for token in alike:
        weight[token] = weight[5] + 0.01 * weight[token]
    model.save_pretrained("base")
    tokenizer("base")


@pytest.fixture(autouse=True)
def chats(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with Path("chats.jsonl").open("w") as file:
        for n in range(1, 41):
            turns = [("user", "a " * n + "<new>"), ("assistant", "b")]
            messages = [{"role": role, "content": text} for role, text in turns]
            print(json.dumps({"messages": messages}), file=file)


def resolved(*overrides):
    return resolve_job(load_config([*overrides, "train.device=cpu"], "train"))


def tokens_of(*overrides):
    return resolved(*overrides).setup.architecture.tuning.tokens


@pytest.mark.parametrize("matrix", ["lm_head", "model.embed_tokens"])
def test_a_control_token_trains_if_the_data_has_it_and_its_row_is_like_another(matrix):
    base([END, SPARE], matrix)
    assert tokens_of(*JOB) == (END,)
    assert tokens_of(*JOB, "model.lora.tokens=[]") == ()


def test_a_model_that_knows_its_control_tokens_gets_a_plain_adapter():
    base([SPARE], tied=True)
    assert tokens_of(*JOB) == ()


@pytest.mark.parametrize(("rows", "more"), [(16, []), (10, ["model.vocab_size=16"])])
def test_an_added_token_trains_in_a_spare_row_or_a_new_one(rows, more):
    base(rows=rows)
    tokenizer("wider", "<new>")
    assert tokens_of(*JOB, "data.tokenizer=wider", *more) == (10,)


def test_fresh_m_layers_train_in_full():
    base()
    tuning = resolved(*JOB, "model.mtp_layers=1").setup.architecture.tuning
    assert not [name for name in tuning.frozen | tuning.adapted if name.startswith("mtp.")]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ("model.lora.tokens=[]", "token 10 is new"),
        ("model.lora.rank=0 model.freeze=[lm_head]", "its row in lm_head.weight"),
        ("model.mtp_layers=1 model.lora.full_mtp_layers=0", "mtp.0.* starts fresh"),
        ("model.mtp_layers=1 model.lora.rank=0 model.freeze=[mlp]", "mtp.0.* starts fresh"),
    ],
)
def test_weights_that_start_fresh_are_not_frozen(overrides, words):
    base()
    tokenizer("wider", "<new>")
    with pytest.raises(UserError, match=words):
        resolved(*JOB, "data.tokenizer=wider", "model.vocab_size=11", *overrides.split())


def test_rows_that_only_pad_the_vocabulary_may_be_frozen():
    base()
    assert tokens_of(*JOB, "model.vocab_size=16") == ()


def test_an_adapter_is_not_exported_for_a_base_with_other_rope(cli):
    base()
    cli("train", *JOB, "model.rope.theta=77", "train.steps=1")
    assert "changed RoPE" in cli("export", "run", "adapter", "--adapter", status=2).stderr


def test_a_run_that_began_without_such_rows_goes_on_without():
    base()
    saved(resolved(*JOB))  # its `lora.tokens` is unset, as in older checkpoints
    base([END])
    assert tokens_of("checkpoint.load=run", JOB[1], "run.dir=branch") == ()


FORKING = """
import os, signal, sys, torch
from pipeloom.settings.overrides import load_config
from training.job.resolve import resolve_job
resolve_job(load_config(sys.argv[1:], "train"))
if not os.fork():
    signal.alarm(20)
    torch.ones(1 << 20).sum()
    os._exit(0)
sys.exit(os.wait()[1])
"""


@pytest.mark.system
def test_ranks_that_are_forked_after_the_rows_were_read_can_use_threads():
    base([END], rows=8192)
    command = [sys.executable, "-c", FORKING, *JOB, "train.device=cpu"]
    subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "2"}, check=True)


def test_new_and_unlearnt_rows_reach_both_exports(cli):
    base([START, END], tied=True)
    tokenizer("wider", "<new>")
    cli("train", *JOB, "data.tokenizer=wider", "model.vocab_size=11", "train.steps=2")
    cli("export", "run", "merged")
    cli("export", "run", "adapter", "--adapter")
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged")
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained("adapter")
    ids = torch.arange(11)[None]
    torch.testing.assert_close(adapted(ids).logits, merged(ids).logits)
    before = transformers.AutoModelForCausalLM.from_pretrained("base").lm_head.weight
    assert (merged.lm_head.weight[:10] != before).any(1).nonzero().tolist() == [[START], [END]]
