"""The real W&B client, read back from its local logs and from a server on loopback."""

import json
import math
import os
import shlex
import signal
import subprocess
import sys

import psutil
import pytest

from tests.training.tracking.runs import Run, losses, true_losses, wait_until
from tests.training.tracking.wandb_files import history, records, values
from training.tracking import wandb_link


def wandb_processes(parent=None):
    """Our process for W&B, and all that it has started."""
    children = psutil.Process(parent).children()
    ours = [child for child in children if alive(child) and "wandb_process" in str(child.cmdline())]
    return [process for child in ours for process in (child, *child.children(recursive=True))]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def send_later(note):
    """Run the command that the warning gives."""
    program, *arguments = shlex.split(note.partition("later with: ")[2])
    subprocess.run([sys.executable, "-m", program, *arguments], check=True, timeout=60)


def assert_not_saved(key, folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert len(files) > 3
    assert [path for path in files if key.encode() in path.read_bytes()] == []


def test_without_a_login_all_is_kept_offline_in_silence(tmp_path, capfd):
    run = Run(tmp_path, group="sweep", tags=["a", "b"], entity="team").train_to(2)
    run.tracker.log({"step": 3, "loss": math.inf, "mfu": 0.5, "rank_1/busy": 0.75})
    run.finish(failed=True)
    assert (run.notes, *capfd.readouterr()) == ([], "", "")
    assert wandb_processes() == []

    (head,) = records(tmp_path, "run")
    assert (head.run_id, head.project, head.entity) == ("run1", "pipeloom", "team")
    assert (head.display_name, head.run_group, head.tags) == (tmp_path.name, "sweep", ["a", "b"])
    assert values(head.config.update)["optim"]["betas"] == [0.9, 0.95]
    first, second, third = history(tmp_path)
    assert losses([first, second]) == true_losses([1, 2])
    assert math.isnan(third["loss"]) and (third["mfu"], third["rank_1/busy"]) == (0.5, 0.75)
    assert ("*", "step") in [(m.glob_name, m.step_metric) for m in records(tmp_path, "metric")]
    assert {"best": 0.25} in [values(record.update) for record in records(tmp_path, "summary")]
    assert [record.exit_code for record in records(tmp_path, "exit")] == [1]
    (table,) = tmp_path.glob("wandb/offline-run-*/files/media/table/layout*")
    assert json.loads(table.read_text()) == {
        "columns": ["rank", "stages", "parameters"],
        "data": [[0, "Et", 10], [1, "tL", 9]],
    }

    Run(tmp_path, last_step=2).train_to(4).finish()
    assert {head.run_id for head in records(tmp_path, "run")} == {"run1"}
    assert losses(history(tmp_path)[3:]) == true_losses([3, 4])


@pytest.mark.parametrize(("mode", "variable"), [("disabled", "online"), ("auto", "disabled")])
def test_disabled_starts_nothing(tmp_path, monkeypatch, mode, variable):
    monkeypatch.setenv("WANDB_MODE", variable)
    Run(tmp_path, mode=mode).train_to(1).finish()
    assert [path.name for path in tmp_path.iterdir()] == ["metrics.jsonl"]


def test_online_a_resume_continues_the_run_and_drops_no_replayed_step(tmp_path, server, key):
    run = Run(tmp_path).train_to(8).finish(failed=True)
    assert run.notes == [f"W&B run: {server.url}/team/pipeloom/runs/run1"]
    Run(tmp_path, last_step=5).train_to(10).finish()
    assert (server.runs, server.exit_codes, server.summary["best"]) == ({"run1"}, [1, 0], 0.25)
    assert losses(server.history) == true_losses([*range(1, 9), *range(6, 11)])
    assert_not_saved(key, tmp_path)


@pytest.mark.system
def test_a_closed_port_is_named_once_and_the_metrics_can_be_sent_later(
    tmp_path, key, request, monkeypatch
):
    monkeypatch.setitem(wandb_link._LIMITS, "start_s", 1)
    folder = tmp_path / "my run"
    (note,) = Run(folder).train_to(3).finish().notes
    assert "did not start the run" in note
    assert losses(history(folder)) == true_losses([1, 2, 3])
    assert_not_saved(key, folder)
    server = request.getfixturevalue("server")
    send_later(note)
    assert (server.runs, losses(server.history)) == ({"run1"}, true_losses([1, 2, 3]))


@pytest.mark.system
@pytest.mark.parametrize(
    ("status", "cause"), [(401, "401"), (503, "not start"), (None, "not start")]
)
def test_a_server_that_refuses_fails_or_hangs(tmp_path, server, monkeypatch, status, cause):
    server.status = status
    if status != 401:
        monkeypatch.setitem(wandb_link._LIMITS, "start_s", 1)
    (note,) = Run(tmp_path).train_to(3).finish().notes
    assert cause in note
    assert losses(history(tmp_path)) == true_losses([1, 2, 3])
    assert len(list(tmp_path.glob("wandb/*run-*"))) == 1  # no empty log for `wandb sync` to trip on


def test_online_without_a_login_says_so_and_never_asks(tmp_path):
    (note,) = Run(tmp_path, mode="online").train_to(1).finish().notes
    assert "wandb login" in note
    assert losses(history(tmp_path)) == true_losses([1])


@pytest.mark.system
def test_a_server_that_stops_answering_during_the_run(tmp_path, server, monkeypatch):
    monkeypatch.setitem(wandb_link._LIMITS, "finish_s", 0.1)
    run = Run(tmp_path)
    wait_until(lambda: list(tmp_path.rglob("*.logged")))  # it has asked W&B for its last step
    server.status = 503
    _, note = run.train_to(3).finish().notes
    assert "the upload did not end" in note
    server.status = 200
    send_later(note)
    assert losses(server.history) == true_losses([1, 2, 3])


def test_a_frozen_process_holds_up_neither_steps_nor_the_end(tmp_path, monkeypatch):
    monkeypatch.setitem(wandb_link._LIMITS, "exit_s", 0.1)
    run = Run(tmp_path)
    process = wait_until(wandb_processes)[0]
    process.suspend()
    run.train_to(20_000)  # more than any pipe holds, as is the summary
    run.tracker.finish({f"rank_{rank}/busy": 0.5 for rank in range(20_000)})
    (note,) = run.notes
    assert "metrics.jsonl" in note
    wait_until(lambda: not alive(process))


@pytest.mark.system
def test_signals_to_the_whole_job_lose_no_metric(tmp_path, server):
    run = Run(tmp_path).train_to(2)
    wait_until(lambda: run.notes)
    for process in reversed(wandb_processes()):
        for number in (signal.SIGUSR1, signal.SIGINT, signal.SIGTERM):
            if alive(process):
                os.kill(process.pid, number)
    run.train_to(4).finish()
    assert len(run.notes) == 1
    assert sorted(set(losses(server.history))) == true_losses([1, 2, 3, 4])
    assert server.exit_codes[-1] == 0


KILLED_TRAINER = """
import pathlib, sys
from conf.schema import Config
from training.tracking.tracker import Tracker
tracker = Tracker(pathlib.Path(sys.argv[1]), Config(), "run1", 0, [])
for line in sys.stdin:
    tracker.log({"step": int(line), "loss": 1 / int(line)})
"""


@pytest.mark.system
def test_a_killed_trainer_leaves_no_process_and_its_resume_fills_the_gap(tmp_path, request):
    command = [sys.executable, "-c", KILLED_TRAINER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0) as trainer:
        trainer.stdin.write(b"1\n2\n")
        wait_until(lambda: len(history(tmp_path)) == 2)
        processes = wandb_processes(trainer.pid)
        assert len(processes) >= 2
        trainer.kill()
    wait_until(lambda: not any(map(alive, processes)), timeout=3)
    with (tmp_path / "metrics.jsonl").open("a") as metrics:  # steps that W&B never saw
        metrics.writelines(json.dumps({"step": s, "loss": 1 / s}) + "\n" for s in range(3, 9))

    Run(tmp_path, last_step=5).train_to(10).finish()
    server = request.getfixturevalue("server")
    send_later(f"later with: wandb sync {shlex.quote(str(tmp_path / 'wandb'))}")
    assert server.runs == {"run1"}
    assert sorted(set(losses(server.history))) == true_losses(range(1, 11))


def test_a_server_s_words_stay_one_plain_line(key):
    assert wandb_link._printable(f"bad key {key}\n\x1b[2Jx") == r"bad key ***\n\x1b[2Jx"
