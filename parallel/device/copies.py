"""Copies between host and device."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class CopyStream:
    """Copies overlap the compute on an accelerator, with one stream each way.

    On a CPU they block.
    """

    def __init__(self, device: torch.device) -> None:
        self.beside_compute = device.type != "cpu"
        if self.beside_compute:
            self._streams = torch.get_device_module(device)
            self._out, self._back = self._streams.Stream(device), self._streams.Stream(device)
        # torch reuses a pinned buffer only once the host has seen its copy end. The host runs
        # ahead, so without this pool it would pin memory for all that a step offloads.
        self._free: defaultdict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)

    def host_buffer(self, like: Tensor) -> Tensor:
        if not self.beside_compute:
            return torch.empty_like(like)
        if free := self._free[_size_class(like)]:
            buffer = free.pop()
        else:
            room = like.new_empty(_size_class(like)[1], device="meta")
            buffer = torch.empty_like(room, device="cpu", pin_memory=True)
        return buffer.as_strided([like.numel()], [1]).view(like.shape)

    def recycle(self, buffers: Sequence[Tensor]) -> None:
        """Return buffers to the pool. The compute stream must have waited for their last copies."""
        if self.beside_compute:
            for buffer in buffers:
                self._free[_size_class(buffer)].append(buffer)

    def copy_all(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], None]:
        """Start the copies, and return a function that makes the compute stream wait for them.

        The host never blocks. Keep the device tensors alive until that function has been called.
        """
        if not self.beside_compute:
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source)
            return lambda: None
        stream = self._out if targets[0].is_cpu else self._back
        stream.wait_stream(self._streams.current_stream())
        with self._streams.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        wait: Callable[[], None] = stream.record_event().wait
        return wait


def _size_class(tensor: Tensor) -> tuple[torch.dtype, int]:
    """The dtype, and the size rounded up to a power of two, as torch does for pinned buffers."""
    return tensor.dtype, 1 << (tensor.numel() - 1).bit_length()
