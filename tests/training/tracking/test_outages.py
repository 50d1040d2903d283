"""W&B fails for a while, or only seems to: the run gets there all the same."""

import subprocess
import threading

import pytest

from conf.schema import Config
from tests.training.tracking.runs import Run, losses, true_losses, wait_until
from tests.training.tracking.wandb_files import history
from tests.training.tracking.wandb_server import DROP, WandbServer
from training.tracking import Tracker, wandb_link

system = pytest.mark.system


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    for limit in ("probe_s", "start_s", "finish_s", "exit_s"):
        monkeypatch.setitem(wandb_link._LIMITS, limit, 100)


def assert_was_online(run, server):
    assert run.train_to(3).finish().notes == [f"W&B run: {server.url}/team/pipeloom/runs/run1"]
    assert losses(server.history) == true_losses([1, 2, 3])


@pytest.mark.parametrize(
    "first",
    [
        {"GET": [502]},
        *[pytest.param({"GET": [it], "POST": [it]}, marks=system) for it in (429, 502, DROP)],
    ],
    ids=str,
)
def test_one_failure_at_the_start_is_outlasted(tmp_path, server, first):
    server.first |= first
    assert_was_online(Run(tmp_path), server)
    assert not any(server.first.values())


@pytest.mark.parametrize(
    "status", [502, *[pytest.param(status, marks=system) for status in (429, DROP)]]
)
def test_a_run_goes_online_once_the_server_answers(tmp_path, server, monkeypatch, status):
    monkeypatch.setitem(wandb_link._LIMITS, "check_every_s", 0.1)
    server.status = status
    run = Run(tmp_path).train_to(2)
    wait_until(lambda: run.notes and list(tmp_path.glob("wandb/offline-run-*")))
    server.status = 200
    wait_until(lambda: run.notes[1:])
    failed, back = run.train_to(4).finish().notes
    assert "if W&B is not back" in failed
    assert back.startswith("W&B answers again") and back.endswith("/runs/run1")
    assert (losses(server.history), server.exit_codes) == (true_losses([1, 2, 3, 4]), [0])
    assert losses(history(tmp_path)) == true_losses([1, 2, 3, 4])  # a sync would add none twice


@system
def test_a_server_that_answers_but_starts_no_run_is_tried_again(tmp_path, server, monkeypatch):
    monkeypatch.setitem(wandb_link._LIMITS, "check_every_s", 0.1)
    monkeypatch.setitem(wandb_link._LIMITS, "start_s", 0.5)
    server.first["POST"] = [502] * 1000
    run = Run(tmp_path).train_to(2)
    wait_until(lambda: run.notes)
    wandb_link._LIMITS["start_s"] = 100
    server.first["POST"].clear()
    wait_until(lambda: run.notes[1:])
    failed, _ = run.train_to(4).finish().notes
    assert "did not start the run" in failed
    assert losses(server.history) == losses(history(tmp_path)) == true_losses([1, 2, 3, 4])


@pytest.fixture
def self_signed(tmp_path_factory, monkeypatch, key):
    pem = tmp_path_factory.mktemp("tls") / "server.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=wandb"
    files = ["-keyout", pem, "-out", pem, "-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run([*command.split(), *files], check=True, capture_output=True)
    server = WandbServer(pem)
    server.certificate = str(pem)
    monkeypatch.setenv("WANDB_BASE_URL", server.url)
    yield server
    server.close()


@pytest.mark.parametrize("trusted", [False, pytest.param(True, marks=system)])
def test_a_self_signed_server_that_the_client_accepts(tmp_path, self_signed, monkeypatch, trusted):
    if trusted:
        monkeypatch.setenv("SSL_CERT_FILE", self_signed.certificate)
    else:
        monkeypatch.setenv("WANDB_INSECURE_DISABLE_SSL", "true")
    assert_was_online(Run(tmp_path), self_signed)


@system
def test_a_self_signed_server_that_the_client_refuses_gets_nothing(
    tmp_path, self_signed, monkeypatch
):
    (note,) = Run(tmp_path).train_to(3).finish().notes
    assert "certificate" in note
    assert (self_signed.runs, losses(history(tmp_path))) == (set(), true_losses([1, 2, 3]))


@system
def test_the_client_s_own_proxy_setting_is_followed(tmp_path, server, monkeypatch, closed_port):
    """The server plays the proxy too. Without it, the address leads nowhere."""
    monkeypatch.setenv("WANDB_BASE_URL", closed_port)
    monkeypatch.setenv("WANDB_HTTP_PROXY", server.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    (note,) = Run(tmp_path).train_to(3).finish().notes
    assert note.startswith("W&B run:")
    assert losses(server.history) == true_losses([1, 2, 3])


def test_a_closed_output_and_a_talkative_interpreter_lose_no_metric(tmp_path, monkeypatch):
    def closed(message):
        raise BrokenPipeError

    (tmp_path / "sitecustomize.py").write_text("print('Welcome', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    config = Config()
    config.wandb.mode = "online"  # with no login, so there is something to say
    tracker = Tracker(tmp_path, config, "run1", 0, [], closed)
    tracker.log({"step": 1, "loss": 1.0})
    tracker.finish({})
    assert losses(history(tmp_path)) == true_losses([1])


def test_a_limit_on_threads_is_a_warning(tmp_path, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch:
        patch.setattr(threading.Thread, "start", refuse)
        (note,) = Run(tmp_path).train_to(1).finish().notes
    assert "can't start new thread" in note
