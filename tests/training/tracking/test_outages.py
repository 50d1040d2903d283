"""W&B fails for a while, or only seems to: the run gets there all the same."""

import subprocess
import threading

import pytest

from conf.schema import Config
from support.log import logging_to
from tests.training.tracking.runs import Run, losses, true_losses
from tests.training.tracking.wandb_files import history
from tests.training.tracking.wandb_server import DROP, WandbServer
from training.tracking import wandb_link
from training.tracking.tracker import Tracker

system = pytest.mark.system


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    for limit in ("start_s", "finish_s", "exit_s"):
        monkeypatch.setitem(wandb_link._LIMITS, limit, 100)


def assert_was_online(run, server):
    assert run.train_to(3).finish().notes == [f"W&B run: {server.url}/team/pipeloom/runs/run1"]
    assert losses(server.history) == true_losses([1, 2, 3])


@system
@pytest.mark.parametrize("status", [502, 429, DROP])
def test_one_failure_at_the_start_is_outlasted(tmp_path, server, status):
    server.first["POST"] = [status]
    assert_was_online(Run(tmp_path), server)
    assert not server.first["POST"]


@system
def test_the_next_job_sends_the_steps_of_one_that_stayed_offline(tmp_path, server, monkeypatch):
    server.status = 502
    with monkeypatch.context() as patch:
        patch.setitem(wandb_link._LIMITS, "start_s", 1)
        (note,) = Run(tmp_path).train_to(2).finish().notes
    assert "wandb sync" in note
    server.status = 200
    assert_was_online(Run(tmp_path, last_step=2), server)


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


@system
@pytest.mark.parametrize("trusted", [False, True])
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


@system
def test_a_closed_output_and_a_talkative_interpreter_lose_no_metric(tmp_path, monkeypatch):
    def closed(message):
        raise BrokenPipeError

    (tmp_path / "sitecustomize.py").write_text("print('Welcome', flush=True)")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    config = Config()
    config.wandb.mode = "online"  # with no login, so there is something to say
    with logging_to(closed):
        tracker = Tracker(tmp_path, config, "run1", 0, [])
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
