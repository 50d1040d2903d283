"""These tests run on the machine's GPUs, or else on the null runtime. See docs/development."""

import os
import subprocess
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pytest
from filelock import FileLock

from tests.processes import ROOT
from tests.training.jobs import metrics
from tools.null_cuda import build, log

REAL_GPU = build.has_real_gpu()
HOST_FAR_AHEAD = {"NULL_CUDA_LAGS": "1"}  # as on a real GPU, and the worst case for memory


@pytest.fixture(scope="session", autouse=True)
def hidden_gpus():
    """Overrides the other tests' fixture."""


def pytest_runtest_setup(item):
    if item.get_closest_marker("real_gpu") and not REAL_GPU:
        pytest.skip("needs values, which the null runtime does not compute")


def pytest_report_header():
    return f"GPU: {'real' if REAL_GPU else 'none, so the null runtime'}"


@dataclass
class Run:
    """A finished command, and the folder in which it ran."""

    folder: Path

    def __getattr__(self, stream):
        if stream not in ("stdout", "stderr"):
            raise AttributeError(stream)
        lines = (self.folder / stream).read_text().splitlines(keepends=True)
        return "".join(line for line in lines if not line.startswith("Still "))  # on a busy machine

    @property
    def metrics(self):
        return metrics(self.folder / "run")

    @cached_property
    def ranks(self):
        """Each rank's calls, if it ran on the null runtime."""
        return log.read_ranks(self.folder / "calls")


def run_python(folder, arguments, null=False, gpus=1, env=None, status=0):
    """Without `null`, on real GPUs if there are some."""
    (folder / "calls").mkdir(parents=True)
    runtime = build.environment(gpus, folder / "calls") if null or not REAL_GPU else {}
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        ended = subprocess.run(
            [sys.executable, *map(str, arguments)],
            cwd=folder,
            env=os.environ | runtime | (env or {}),
            stdout=stdout,
            stderr=stderr,
            timeout=550,
        )
    run = Run(folder)
    assert ended.returncode == status, run.stdout + run.stderr
    return run


@pytest.fixture
def python(tmp_path):
    return lambda *arguments, **options: run_python(
        tmp_path / str(len(list(tmp_path.iterdir()))), arguments, **options
    )


@pytest.fixture
def pipeloom(python):
    return lambda *arguments, **options: python("-m", "pipeloom", *arguments, **options)


@pytest.fixture
def trained(tmp_path_factory):
    """A job of jobs.py after its steps. It runs once, for all tests and all of pytest's workers."""
    from tests.cuda.jobs import JOBS

    base = tmp_path_factory.getbasetemp()
    shared = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def trained(name, null=False):
        folder = shared / f"{name}-{'null' if null or not REAL_GPU else 'real'}"
        with FileLock(f"{folder}.lock"):
            if not folder.exists():
                command = [ROOT / "train.py", *JOBS[name], "run.dir=run"]
                run_python(folder, command, null, env=HOST_FAR_AHEAD)
                (folder / "done").touch()
        assert (folder / "done").exists(), Run(folder).stderr
        return Run(folder)

    return trained
