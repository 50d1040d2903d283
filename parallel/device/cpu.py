"""CPU ranks, over gloo."""

import ctypes
import os
import platform
import resource
import sys
from contextlib import suppress

import torch

from parallel.device.platform import Platform


class Cpu(Platform):
    def count(self) -> int:
        return 1

    def claim(self, local_rank: int, deterministic: bool, shared: bool) -> torch.device:
        _keep_freed_memory()
        _let_threads_finish_their_turn()
        return torch.device("cpu")

    def name(self, device: torch.device) -> str:
        instructions = torch.backends.cpu.get_cpu_capability()
        return f"{platform.machine()} {instructions}, {torch.get_num_threads()} thread(s)"

    def peak_memory_bytes(self, device: torch.device) -> int:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        return peak if sys.platform == "darwin" else peak * 1024


def _keep_freed_memory() -> None:
    """Stop glibc from returning large blocks to the kernel, which costs page faults every step."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)


def _let_threads_finish_their_turn() -> None:
    """Transfers are quicker if gloo's threads, on waking, don't preempt the one that posts them.

    Threads inherit the scheduling policy, so call this before making any process group.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # some sandboxes forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
