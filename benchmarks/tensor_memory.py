"""The peak bytes of live tensors in this process.

with tensor_memory(device) as memory:
    step()
print(memory.peak_bytes)
"""

import ctypes
import os
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from torch._C import _autograd, _profiler

MIB = 2**20


@dataclass
class Memory:
    """Filled in when the block ends."""

    peak_bytes: int = 0


@contextmanager
def tensor_memory(device="cpu"):
    """Count tensors allocated inside the block, temporaries inside operators included.

    On a GPU this is the allocator's peak over its level at the start, so freeing an older tensor
    inside the block lowers it. On a CPU it runs torch's profiler: blocks cannot be nested, and
    should not be timed.
    """
    device = torch.device(device)
    memory = Memory()
    if device.type == "cpu":
        with _counting_on_all_threads(), _allocation_events() as events:
            yield memory
        memory.peak_bytes = _peak(events)
    else:
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
        yield memory
        memory.peak_bytes = torch.accelerator.max_memory_allocated(device) - before


@contextmanager
def _counting_on_all_threads():
    """The profiler sees one thread. With this flag of c10, the running total in its events also
    follows what other threads allocate and free, as gloo's do."""
    library = ctypes.CDLL(str(next((Path(torch.__file__).parent / "lib").glob("libc10.*"))))
    flag = ctypes.c_bool.in_dll(library, "FLAGS_caffe2_report_cpu_memory_usage")
    flag.value = True
    try:
        yield
    finally:
        flag.value = False


@contextmanager
def _allocation_events():
    """A list that holds, after the block, its allocations and frees in order."""
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # it would announce each start and stop
    profile = torch.autograd.profiler.profile(profile_memory=True, use_kineto=True)
    config, activities = profile.config(), {_profiler.ProfilerActivity.CPU}
    _autograd._prepare_profiler(config, activities)
    # Leaving the operators out makes long blocks much cheaper.
    _autograd._enable_profiler(config, activities, {_profiler.RecordScope.USER_SCOPE})
    events = []
    try:
        torch.empty(1)  # the first event gives the level at the start
        yield events
    finally:
        result = _autograd._disable_profiler()
    found, pending = [], list(result.experimental_event_tree())
    while pending:
        event = pending.pop()
        pending += event.children
        if event.tag == _profiler._EventType.Allocation:
            found.append((event.start_time_ns, event.extra_fields))
    events += [fields for _, fields in sorted(found, key=lambda pair: pair[0])]


def _peak(events):
    start = events[0].total_allocated - events[0].alloc_size
    peak, own = 0, set()
    for event in events[2:]:
        if event.alloc_size > 0:
            own.add(event.ptr)
        elif event.ptr in own:
            own.remove(event.ptr)
        else:  # a tensor from an earlier block, which the running total still held
            start += event.alloc_size
        peak = max(peak, event.total_allocated - start)
    return peak
