"""A copy of a rank's tensors in host memory, which is reused from save to save."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from checkpoint.shards import Chunked

# torch rounds each pinned allocation up to a power of two, so one big buffer could waste half.
_SLAB_ELEMENTS = 1 << 24


class Snapshot:
    def __init__(self) -> None:
        self._sizes: list[int] = []
        self._buffers: list[Tensor] = []

    def take(self, parts: Sequence[Chunked]) -> list[Chunked]:
        """Copies of `parts`, valid until the next call."""
        chunks = [chunk for part in parts for chunk in part.chunks]
        accelerators = {chunk.device for chunk in chunks if not chunk.is_cpu}
        sizes = [len(chunk) for chunk in chunks]
        if sizes != self._sizes:
            self._buffers, self._sizes = _allocate(sizes, pinned=bool(accelerators)), sizes
        for buffer, chunk in zip(self._buffers, chunks, strict=True):
            buffer.copy_(chunk, non_blocking=True)
        for device in accelerators:
            torch.accelerator.synchronize(device)
        buffers = iter(self._buffers)
        return [part._replace(chunks=[next(buffers) for _ in part.chunks]) for part in parts]


def _allocate(sizes: list[int], pinned: bool) -> list[Tensor]:
    buffers = []
    free, remaining = torch.empty(0, device="cpu"), sum(sizes)
    for size in sizes:
        if size > len(free):
            free = _slab(max(size, min(remaining, _SLAB_ELEMENTS)), pinned)
        buffers.append(free[:size])
        free, remaining = free[size:], remaining - size
    return buffers


def _slab(elements: int, pinned: bool) -> Tensor:
    if pinned:
        return torch.empty(elements, dtype=torch.float32, device="cpu", pin_memory=True)
    # numpy asks for huge pages, which spares the first snapshot most of its page faults.
    return torch.from_numpy(np.empty(elements, dtype=np.float32))
