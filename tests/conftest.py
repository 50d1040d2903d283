import os
import signal

import pytest
from hypothesis import settings

from tests.processes import ROOT, Command, RankPool

# Tests run side by side, and threads that spin at a barrier would starve each other.
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test reads the user's W&B login or writes to their caches."""
    folder = tmp_path_factory.mktemp("environment")
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("WANDB_", "SLURM_"))]:
            patch.delenv(name)
        for name in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR", "NETRC"):
            patch.setenv(name, str(folder / name.lower()))
        patch.setenv("WANDB_ERROR_REPORTING", "false")
        patch.setenv("WANDB_MODE", "disabled")
        patch.setenv("PIPELOOM_CACHE", str(folder / "cache"))
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        yield


@pytest.fixture(scope="session", autouse=True)
def hidden_gpus():
    """These tests fork, and plant faults that only forked ranks inherit. CUDA survives no fork."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        yield


@pytest.fixture(scope="session", autouse=True)
def signals_arrive():
    """`nohup make test &` ignores these, and jobs inherit that. They inherit no handler."""
    handlers = {signal.SIGHUP: lambda *_: None, signal.SIGINT: signal.default_int_handler}
    for number, handler in handlers.items():
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, handler)


@pytest.fixture(scope="session")
def ranks():
    pool = RankPool()
    yield pool
    pool.close()


@pytest.fixture
def start(tmp_path):
    """Start `pipeloom ARGUMENTS` in tmp_path. `setup` runs first, inside the new process."""
    started = []

    def start(*arguments, env=None, setup=None):
        started.append(Command(arguments, tmp_path, env, setup))
        return started[-1]

    yield start
    for command in started:
        command.kill()


@pytest.fixture
def cli(start):
    """Run `pipeloom ARGUMENTS` to its end, and check its exit status unless that is None."""

    def cli(*arguments, status=0, **options):
        finished = start(*arguments, **options).finish()
        assert status in (None, finished.status), finished.output
        return finished

    return cli
