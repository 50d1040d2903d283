"""What differs between a CPU and a GPU rank, outside the kernels."""

import ctypes
import os
import resource
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import torch
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

# Dense bf16 TFLOP/s from the makers' data sheets, by a part of the device's name.
_PEAK_TFLOPS = {
    "H100 PCIe": 756.0,
    "H100 NVL": 835.0,
    "H200 NVL": 835.0,
    "H100": 989.0,
    "H200": 989.0,
    "A100": 312.0,
    "GB200": 2500.0,
    "B200": 2250.0,
    "L40S": 362.0,
}


def claim_device(kind: str, local_rank: int, local_size: int, deterministic: bool) -> torch.device:
    """Take this rank's GPU, and its share of the machine's cores."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, _cores() // local_size))
    if kind == "cpu":
        _keep_freed_memory()
        _let_threads_finish_their_turn()
        return torch.device("cpu")
    if deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    # srun may show each task only its own GPU.
    index = local_rank % torch.accelerator.device_count()
    torch.accelerator.set_device_index(index)
    return torch.device(kind, index)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.accelerator.synchronize(device)


def peak_memory_bytes(device: torch.device) -> int:
    """Tensors on a GPU; the whole process on a CPU."""
    if device.type == "cuda":
        return torch.accelerator.max_memory_allocated(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def peak_tflops(device: torch.device, precision: str) -> float | None:
    if device.type != "cuda" or precision != "bf16":
        return None
    name = torch.cuda.get_device_name(device)
    return next((peak for part, peak in _PEAK_TFLOPS.items() if part in name), None)


class CopyStream:
    """Copies between host and device: beside the compute on a GPU, at once elsewhere."""

    def __init__(self, device: torch.device) -> None:
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu", pin_memory=self.stream is not None)

    def copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        """Start the copy. The result makes later compute wait for it; the host never does."""
        with self._after_compute():
            target.copy_(source, non_blocking=True)
        if self.stream is None:
            return lambda: None
        (target if target.is_cuda else source).record_stream(self.stream)
        wait: Callable[[], None] = self.stream.record_event().wait
        return wait

    @contextmanager
    def _after_compute(self) -> Iterator[None]:
        if self.stream is None:
            yield
            return
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _keep_freed_memory() -> None:
    """glibc gives large blocks back to the kernel, and every step then faults them in again."""
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        trim_threshold, mmap_threshold = -1, -3
        mallopt(trim_threshold, 1 << 30)
        mallopt(mmap_threshold, 32 << 20)


def _let_threads_finish_their_turn() -> None:
    """Transfers are quicker if gloo's threads, on waking, don't preempt the one that posts them.

    Threads inherit this, so it comes before any process group.
    """
    if sys.platform == "linux" and os.sched_getscheduler(0) == os.SCHED_OTHER:
        with suppress(OSError):  # some sandboxes forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
