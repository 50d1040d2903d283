"""A contender's ranks: processes that stay alive, and sleep on a pipe while others take a turn."""

import multiprocessing
import os
import tempfile
import time
import traceback
from contextlib import ExitStack, suppress
from multiprocessing.connection import wait
from typing import NamedTuple

import torch
import torch.distributed as dist

from benchmarks.tensor_memory import tensor_memory

_CONTEXT = multiprocessing.get_context("forkserver")


def preload(*modules):
    """Import these once for all ranks. Call it before the first ranks start."""
    _CONTEXT.set_forkserver_preload(["torch", "torch._dynamo", *modules])


preload()


class Step(NamedTuple):
    seconds: float
    loss: float | None = None
    grad_norm: float | None = None


class Ranks:
    """Runs `build(device, *arguments)` on each rank. What it builds has a method `step()`, which
    returns the loss and the gradient norm; the last rank's are reported.

    With `connected=False` each process is a world of its own, with the same share of the machine.
    """

    def __init__(
        self,
        size,
        device_type,
        build,
        *arguments,
        connected=True,
        watch_memory=False,
        timeout_s=1200,
    ):
        self.connected, self.history, self._timeout_s = connected, [], timeout_s
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _CONTEXT.Pipe()
            place = _Place(rank, size, connected, device_type, self._folder.name)
            process = _CONTEXT.Process(
                target=_serve, args=(theirs, place, watch_memory, build, arguments), daemon=True
            )
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        for process in self._processes:
            process.kill()
            process.join()
        self._folder.cleanup()

    def step(self):
        """Take one step. It lasts from the first rank's start to the last rank's end; unconnected
        runs add up their speeds instead."""
        starts, ends, results = zip(*self.ask("step"), strict=True)
        if self.connected:
            seconds = max(ends) - min(starts)
        else:
            seconds = 1 / sum(1 / (end - start) for start, end in zip(starts, ends, strict=True))
        self.history.append(Step(seconds, *results[-1]))
        return seconds

    def peak_bytes(self):
        """Each rank's peak tensor memory since it started. This ends `watch_memory`."""
        return self.ask("peak_bytes")

    def ask(self, request):
        """`step`, `peak_bytes`, or a function to call with what each rank built."""
        for pipe in self._pipes:
            with suppress(BrokenPipeError):  # a rank that failed has left its cause in the pipe
                pipe.send(request)
        answers = {}
        while pending := [pipe for pipe in self._pipes if pipe not in answers]:
            if not (ready := wait(pending, self._timeout_s)):
                raise TimeoutError(f"no answer to {request} in {self._timeout_s} s")
            for pipe in ready:
                failure, answers[pipe] = pipe.recv()
                if failure:
                    raise RuntimeError(f"rank {self._pipes.index(pipe)} failed:\n{failure}")
        return [answers[pipe] for pipe in self._pipes]


class _Place(NamedTuple):
    rank: int
    size: int
    connected: bool
    device_type: str
    folder: str


def _serve(pipe, place, watch_memory, build, arguments):
    try:
        device = _join(place)
        watching = ExitStack()
        memory = watching.enter_context(tensor_memory(device)) if watch_memory else None
        contender = build(device, *arguments)
        while True:
            request = pipe.recv()
            if request == "step":
                answer = _timed_step(contender, device)
            elif request == "peak_bytes":
                watching.close()
                answer = memory.peak_bytes
            else:
                answer = request(contender)
            pipe.send((None, answer))
    except (EOFError, KeyboardInterrupt):
        pass
    except Exception:
        pipe.send((traceback.format_exc(), None))
        time.sleep(5)  # the parent reads the cause before another rank notices and fails too


def _join(place):
    threads = max(1, len(os.sched_getaffinity(0)) // place.size)
    os.environ["OMP_NUM_THREADS"] = str(threads)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(threads)
    device = torch.device("cpu")
    if place.device_type != "cpu":
        device = torch.device(place.device_type, place.rank)
        torch.accelerator.set_device_index(place.rank)
    rank, size = (place.rank, place.size) if place.connected else (0, 1)
    store = dist.FileStore(f"{place.folder}/store{place.rank - rank}", size)
    backend = dist.get_default_backend_for_device(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)
    return device


def _timed_step(contender, device):
    dist.all_reduce(ready := torch.zeros(1, device=device))
    ready.item()
    start = time.monotonic()  # one clock for all processes of a machine
    result = contender.step()
    if device.type != "cpu":
        torch.accelerator.synchronize(device)
    return start, time.monotonic(), result
