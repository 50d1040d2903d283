"""`pipeloom.load`, against transformers and torch's AdamW."""

import os
import re
import signal
import subprocess
import sys
import threading
import time

import psutil
import pytest
import torch
import transformers
from safetensors.torch import load_file

import pipeloom
from tests.checkpoint.huggingface.models import random_model
from tests.pipeloom.test_api import THEIRS, script
from tests.processes import ROOT
from tests.training.jobs import assert_gone, free_port, metrics
from tests.training.test_nf4 import save_base

RANDOM = torch.Generator().manual_seed(0)
ROWS = [
    {
        "tokens": torch.randint(256, (length,), generator=RANDOM).tolist(),
        "weights": torch.randn(length - 1, generator=RANDOM),
    }
    for length in (5, 64, 1, 2, 31, 33, 17, 64, 9)
]
SETTINGS = {"model.init_from": "model", "data.tokenizer": "bytes", "train.seq_len": 64}
SMALL = ["model.num_layers=2", "parallel.pp=2", "run.dir=run"]
BAD_ROWS = [
    ([{"tokens": [1, 261], "weights": [1]}], "ids from 0 to 260"),
    ([{"tokens": [1.5, 2], "weights": [1]}], "no list of ids"),
    ([{"tokens": "hello", "weights": [1]}], "no list of ids"),
    ([ROWS[0], {"tokens": [1] * 65, "weights": [1] * 64}], "row 1 has 65 tokens"),
    ([{"tokens": [1, 2], "weights": [1, 1]}], "not 1 finite numbers"),
    ([{"tokens": [1, 2], "weights": [float("nan")]}], "not 1 finite numbers"),
    ([{"tokens": [1, 2]}], "has no weights"),
    ([{"tokens": [1, 2], "weight": [1]}], "has 'weight'"),
    (ROWS[0], "is no dict"),
    (None, "is no dict"),
]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def their_logprobs(model, row):
    ids = torch.tensor(row["tokens"])
    return model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]


@pytest.mark.parametrize(
    "shape",
    [
        {"pp": 2, "tp": 2, "sequence_parallel": True},
        pytest.param({"dp": 2, "cp": 2, "shard": "full"}, marks=pytest.mark.system),
    ],
)
def test_a_loop_of_ones_own_is_that_of_transformers(cli, tmp_path, shape):
    (model := random_model("llama", eos_token_id=256)).save_pretrained("model")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, eps=1e-2, weight_decay=0)
    settings = SETTINGS | {"parallel": shape, "optim.eps": 1e-2, "run.dir": tmp_path / "run"}
    with pipeloom.load(settings) as trainer:
        for rows, words in BAD_ROWS:
            with pytest.raises(pipeloom.Error, match=words):
                trainer.forward_backward(rows)
        with pytest.raises(pipeloom.Error, match="no gradient"):
            trainer.optim_step()
        with pytest.raises(pipeloom.Error, match="prompt 1"):
            trainer.generate([[{"role": "user"}, {"content": "\ud800", "role": "user"}]])
        for step in (1, 2):
            expected = [their_logprobs(model, row) for row in ROWS]
            losses = [-own @ row["weights"] for own, row in zip(expected, ROWS, strict=True)]
            first = trainer.forward_backward(ROWS[:1])
            scores = trainer.logprobs(ROWS)
            others = trainer.forward_backward(ROWS[1:])
            for found in (scores, first.logprobs + others.logprobs):
                assert found == [pytest.approx(own.tolist(), abs=1e-4) for own in expected]
            assert others.loss == pytest.approx(sum(losses[1:]).item(), rel=1e-4)
            sum(losses).backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()
            optimizer.step()
            optimizer.zero_grad()
            logged = trainer.optim_step(lr=1e-3)
            assert (logged["step"], logged["lr"]) == (step, 1e-3)
            assert logged["grad_norm"] == pytest.approx(norm, rel=1e-4)
        torch.testing.assert_close(dict(trainer.weights()), model.state_dict(), atol=1e-6, rtol=0)
        prompts = [row["tokens"] for row in ROWS[::2]]
        greedy = [
            model.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :]
            for ids in prompts
        ]
        assert trainer.generate(prompts, 6, 0) == [reply.tolist() for reply in greedy]
        assert trainer.generate(prompts[:1], 6, 0, stop=greedy[0][2:3]) == [greedy[0][:3].tolist()]
        drawn = torch.tensor(trainer.generate([[7]] * 600, 1, temperature=0.5, seed=0))[:, 0]
        odds = (model(torch.tensor([[7]])).logits[0, 0] / 0.5).softmax(0)
        assert (drawn.bincount(minlength=261) / 600 - odds).abs().max() < 0.05
        assert isinstance(trainer.generate(["Hi"], 2)[0], str)
        assert trainer.save() == trainer.save() == tmp_path / "run/checkpoints/step_00000002"
        ranks = psutil.Process(trainer._child.process.pid).children(recursive=True)
    assert len(ranks) >= 4
    assert_gone(ranks)
    with pytest.raises(pipeloom.Error, match="closed"):
        trainer.logprobs(ROWS)
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1, 2]
    cli("export", "run", "out")
    exported = transformers.AutoModelForCausalLM.from_pretrained("out").state_dict()
    torch.testing.assert_close(exported, model.state_dict(), atol=1e-6, rtol=0)
    assert "no data to train" in cli("resume", "run", status=2).stderr


@pytest.mark.system
def test_a_saved_loop_goes_on_in_another_shape_and_streams_its_export(tmp_path):
    save_base(tmp_path)
    job = SETTINGS | {"model.init_from": "base", "model.quantize": "nf4", "optim.lr": 0.01}
    job |= {"model.lora": {"rank": 2, "targets": ["experts"]}, "run.dir": "run"}

    def step(trainer):
        trainer.forward_backward(ROWS)
        return trainer.optim_step()

    with pipeloom.load(job | {"parallel.timeout_s": 3, "parallel.pp": 2}) as trainer:
        assert trainer.save().name == "step_00000000"
        step(trainer)
        time.sleep(7)  # waiting for the caller is no hang
        trainer.save()
        expected = step(trainer)
    with pipeloom.load(job | {"parallel.dp": 2, "parallel.ep": 2}) as trainer:
        found = step(trainer)
        assert (found["step"], found["loss"]) == (2, pytest.approx(expected["loss"], rel=1e-5))
        trainer.save()
        streamed = dict(trainer.weights(torch.bfloat16))
    out = pipeloom.export({"checkpoint": "run", "out": "out", "dtype": "bfloat16"})
    torch.testing.assert_close(streamed, load_file(next(out.glob("*.safetensors"))), atol=0, rtol=0)
    assert pipeloom.eval(["run", "train.eval_tokens=200"])["tokens"] > 0


@pytest.mark.system
def test_no_rank_outlives_a_caller_that_has_its_own_model_py(tmp_path):
    text = f"{THEIRS}\nimport pipeloom, time\nt = pipeloom.load({SMALL})\nprint('UP', flush=True)\n"
    caller = subprocess.Popen(script(tmp_path, text + "time.sleep(99)"), stdout=subprocess.PIPE)
    assert b"UP\n" in caller.stdout
    ranks = psutil.Process(caller.pid).children(recursive=True)
    caller.kill()
    caller.wait()
    assert len(ranks) >= 3
    assert_gone(ranks)


@pytest.mark.system
def test_a_trainer_outlives_its_thread_and_ctrl_c_but_reports_a_dead_rank():
    made = []
    thread = threading.Thread(target=lambda: made.append(pipeloom.load(SMALL)))
    thread.start()
    thread.join()
    with made[0] as trainer:
        expected = trainer.logprobs(ROWS)
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            trainer.generate([[1]] * 20, 60, stop=[])
        assert trainer.logprobs(ROWS) == expected
        psutil.Process(trainer._child.process.pid).children()[-1].kill()
        with pytest.raises(pipeloom.Error, match="was killed by SIGKILL"):
            trainer.logprobs(ROWS)


@pytest.mark.system
def test_the_same_script_on_two_nodes_is_driven_by_the_first(tmp_path):
    nodes = [*SMALL, "launch.nnodes=2", f"launch.rendezvous=127.0.0.1:{free_port()}"]
    command = script(
        tmp_path,
        f"import pipeloom, sys\nwith pipeloom.load({nodes} + sys.argv[1:]) as trainer:\n"
        "    print('SCORES', trainer.logprobs([{'tokens': [1, 2, 3]}]))\n",
    )
    both = [
        subprocess.Popen([*command, f"launch.node_rank={n}"], stdout=subprocess.PIPE, text=True)
        for n in (0, 1)
    ]
    first, second = (each.communicate(timeout=120)[0] for each in both)
    assert [each.returncode for each in both] == [0, 0]
    assert "SCORES [[-5." in first and "SCORES" not in second


def test_a_mistake_in_the_settings_raises():
    with pytest.raises(pipeloom.Error, match=r"parallel\.tp=3"):
        pipeloom.load({"parallel.tp": 3})


@pytest.mark.system
def test_the_grpo_example_raises_its_reward():
    done = subprocess.run(
        [sys.executable, ROOT / "examples/grpo.py"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    rewards = list(map(float, re.findall(r"reward (\S+)", done.stdout)))
    assert "pp=2" in done.stdout and rewards[0] < 0.1 and rewards[-1] > 0.8


@pytest.mark.system
def test_a_mixture_is_split_into_calls_freely_and_the_run_is_saved_when_it_should(tmp_path):
    (tmp_path / "stop.py").write_text(
        "from pipeloom.extend import Plugin, StopRun\n"
        "def stop(metrics):\n    if metrics['step'] == 3:\n        raise StopRun('enough')\n"
        "plugin = Plugin(callbacks=[stop])\n"
    )
    keys = ["model.moe.experts=4", "parallel.dp=3", "checkpoint.every=2", "plugins=[stop.py]"]
    with pipeloom.load(["model.num_layers=2", *keys, "run.dir=run"]) as trainer:
        steps, rows = [], [row | {"weights": row["weights"] / 1000} for row in ROWS]
        for calls in [rows], [rows[:2], rows[2:5], rows[5:]]:
            for own in calls:
                trainer.forward_backward(own)
            steps.append(trainer.optim_step(0))
        assert steps[1]["grad_norm"] == pytest.approx(steps[0]["grad_norm"], rel=1e-5)
        assert steps[1]["moe/balance_loss"] < 1.5
        parts = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
        first, second = trainer.encode([parts, [{"role": "user", "content": "hi"}]])
        assert first == second
        with pytest.raises(pipeloom.Error, match="low is above high"):
            trainer.forward_backward([], "ppo", low=1.5)
        trainer.forward_backward(rows)
        with pytest.raises(pipeloom.Error, match="step 3 is saved"):
            trainer.optim_step()
    saved = sorted(each.name for each in (tmp_path / "run/checkpoints").glob("step_*"))
    assert saved == ["step_00000002", "step_00000003"]
