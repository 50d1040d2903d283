"""Real processes for tests, forked from one server that has paid for the imports."""

import multiprocessing
import os
import signal
import sys
import tempfile
import time
import traceback
import warnings
from dataclasses import dataclass
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

ROOT = Path(__file__).parent.parent
CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["tests.preload"])


class RankPool:
    """Idle processes that run `function(*arguments)` as the ranks of a fresh gloo world."""

    def __init__(self):
        self.workers = []

    def run(self, world_size, function, *arguments, timeout=120):
        """Return each rank's result. `function` must stand at the top level of a module."""
        while len(self.workers) < world_size:
            ours, theirs = CONTEXT.Pipe()
            process = CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
            process.start()
            theirs.close()
            self.workers.append((process, ours))
        pipes = [pipe for _, pipe in self.workers[:world_size]]
        results = {}
        with tempfile.TemporaryDirectory() as folder:
            try:
                for rank, pipe in enumerate(pipes):
                    pipe.send((folder, rank, world_size, function, arguments))
                while pending := [pipe for pipe in pipes if pipe not in results]:
                    ready = wait(pending, timeout)
                    assert ready, f"ranks {[pipes.index(pipe) for pipe in pending]} hang"
                    for pipe in ready:
                        failure, results[pipe] = pipe.recv()
                        assert not failure, f"rank {pipes.index(pipe)} failed:\n{failure}"
            except BaseException:
                self.close()
                raise
        return [results[pipe] for pipe in pipes]

    def close(self):
        for process, _ in self.workers:
            process.kill()
            process.join()
        self.workers = []


def _serve(pipe):
    import torch
    import torch.distributed as dist

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    warnings.simplefilter("error", UserWarning)
    while True:
        try:
            folder, rank, size, function, arguments = pipe.recv()
            store = dist.FileStore(f"{folder}/store", size)
            timeout = timedelta(seconds=120)
            dist.init_process_group(
                "gloo", store=store, rank=rank, world_size=size, timeout=timeout
            )
            result = function(*arguments)
            dist.barrier()
            dist.destroy_process_group()
            pipe.send((None, result))
        except EOFError:
            return
        except BaseException:
            pipe.send((traceback.format_exc(), None))


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str

    @property
    def output(self):
        return self.stdout + self.stderr


class Command:
    """`pipeloom ARGUMENTS` in a process group of its own."""

    def __init__(self, arguments, cwd, env=None, setup=None):
        self.logs = tempfile.TemporaryDirectory()
        self.paths = [Path(self.logs.name, name) for name in ("stdout", "stderr")]
        for path in self.paths:
            path.touch()
        environment = {**os.environ, **(env or {})}
        self.process = CONTEXT.Process(
            target=_run_command,
            args=([str(word) for word in arguments], cwd, environment, self.paths, setup),
        )
        self.process.start()
        self.pid = self.process.pid

    @property
    def output(self):
        return "".join(path.read_text() for path in self.paths)

    def wait_until(self, condition, timeout=120):
        deadline = time.monotonic() + timeout
        while not condition():
            assert self.process.is_alive() or condition(), f"it ended early:\n{self.output}"
            assert time.monotonic() < deadline, f"it never got there:\n{self.output}"
            time.sleep(0.02)

    def finish(self, timeout=200):
        self.process.join(timeout)
        if self.process.is_alive():
            self.kill()
            raise AssertionError(f"it did not end:\n{self.output}")
        return Finished(self.process.exitcode, *(path.read_text() for path in self.paths))

    def kill(self):
        if self.process.is_alive():
            os.kill(self.pid, signal.SIGKILL)
        self.process.join()


def _run_command(arguments, cwd, environment, paths, setup):
    from pipeloom.cli import main

    os.setsid()
    os.chdir(cwd)
    os.environ.clear()
    os.environ.update(environment)
    tempfile.tempdir = environment.get("TMPDIR", str(paths[0].parent))  # a killed one leaves files
    for stream, path in zip((sys.stdout, sys.stderr), paths, strict=True):
        os.dup2(os.open(path, os.O_WRONLY | os.O_APPEND), stream.fileno())
    if setup:
        setup()
    main(arguments)
