"""What this machine has. Without a GPU driver it answers without importing torch."""

import os
from pathlib import Path

import psutil

_GPU_DRIVERS = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
GIB = 1 << 30


def gpu_count() -> int:
    if not any(Path(driver).exists() for driver in _GPU_DRIVERS):
        return 0
    import torch

    return torch.cuda.device_count()


def gpu_is_bound_to_task() -> bool:
    """Whether Slurm shows each task a GPU of its own, and no other."""
    settings = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND", "SLURM_TRES_PER_TASK")
    return any(
        value and ("gpu" in value or "GPU" in name) and "none" not in value
        for name in settings
        for value in [os.environ.get(name, "")]
    )


def gpu_memory_bytes() -> int:
    import torch

    return int(torch.cuda.get_device_properties(0).total_memory)


def gpu_has_bf16() -> bool:
    import torch

    return torch.cuda.get_device_properties(0).major >= 8


def host_memory_bytes() -> int:
    total = psutil.virtual_memory().total
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    return min(total, int(limit)) if limit.isdigit() else total
