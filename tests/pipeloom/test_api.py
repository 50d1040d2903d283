"""`pipeloom.train` and `pipeloom.plan`, from programs of the user's own."""

import json
import signal
import subprocess
import sys
import time

import pytest

import pipeloom
from tests.training.jobs import JOB, metrics

USERS_FILES = ["model.py", "conf.py", "data/__init__.py", "training/loop.py"]
THEIRS = "import model, conf, data, training.loop"
CHECK = """
assert [each.WHOSE for each in (model, conf, data, training.loop)] == ["theirs"] * 4
"""


def script(folder, text):
    for name in USERS_FILES:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text("WHOSE = 'theirs'")
    (folder / "training/__init__.py").touch()
    (folder / "script.py").write_text(text)
    return [sys.executable, "script.py"]


def test_plan_gives_the_object_of_the_command(cli):
    assert pipeloom.plan(JOB) == json.loads(cli("plan", "--json", *JOB).stdout)


@pytest.mark.parametrize("call", [pipeloom.plan, pipeloom.train])
def test_a_mistake_raises_the_commands_message(cli, call):
    with pytest.raises(pipeloom.Error) as raised:
        call(["parallel.tp=3"])
    assert f"error: {raised.value}\n" == cli(call.__name__, "parallel.tp=3", status=2).stderr


def test_one_text_in_place_of_a_list_is_explained():
    with pytest.raises(pipeloom.Error, match="Give a list"):
        pipeloom.plan("parallel.pp=2 parallel.dp=2")


def test_export_passes_on_a_step_of_0(monkeypatch):
    monkeypatch.setattr(pipeloom.api, "_call", lambda _, words: {"out": " ".join(words)})
    given = {"checkpoint": "run", "out": "new", "step": 0, "adapter": False, "dtype": None}
    assert str(pipeloom.export(given)) == "--step=0 -- run new"


@pytest.mark.system
@pytest.mark.parametrize("imports", [f"{THEIRS}, pipeloom", f"import pipeloom; {THEIRS}"])
def test_the_users_modules_of_the_same_names_stay_theirs(tmp_path, imports):
    text = f"{imports}\nassert pipeloom.plan(['parallel.pp=2'])['schedule'] == '1f1b'{CHECK}"
    subprocess.run(script(tmp_path, text), cwd=tmp_path, check=True)


@pytest.mark.system
def test_train_leaves_its_caller_alone_and_shows_in_a_notebook(tmp_path):
    text = f"""
import contextlib, io, multiprocessing, signal, sys, time
{THEIRS}, pipeloom

signal.signal(signal.SIGTERM, print)
handlers = lambda: [signal.getsignal(number) for number in signal.Signals]
before, path = handlers(), sys.path[:]
child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600], daemon=True)
child.start()
with contextlib.redirect_stdout(io.StringIO()) as cell:  # as a notebook's kernel does
    run = pipeloom.train({JOB!r})
assert child.is_alive() and handlers() == before and sys.path == path
child.kill()
assert "torch" not in sys.modules and "step 4/4" in cell.getvalue()
assert run.checkpoint == run.dir / "checkpoints/step_00000004" and run.checkpoint.is_dir()
assert [row["step"] for row in run.metrics] == [1, 2, 3, 4]
{CHECK}"""
    subprocess.run(script(tmp_path, text), cwd=tmp_path, check=True)


@pytest.mark.system
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_a_run_is_saved_when_its_caller_is_interrupted_or_killed(tmp_path, number):
    text = f"""import signal, pipeloom
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
pipeloom.train({[*JOB, "train.steps=1000000", "run.dir=run"]!r})"""
    with subprocess.Popen(script(tmp_path, text), cwd=tmp_path, stderr=subprocess.PIPE) as caller:
        while not metrics(tmp_path / "run"):
            assert caller.poll() is None
            time.sleep(0.05)
        caller.send_signal(number)
        assert (b"KeyboardInterrupt" in caller.communicate()[1]) == (number == signal.SIGINT)
    while not list(tmp_path.glob("run/checkpoints/step_*")):
        assert number == signal.SIGKILL
        time.sleep(0.05)
