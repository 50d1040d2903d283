"""Keeps what a forward pass saves in host memory until its backward pass."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.multiprocessing.reductions import StorageWeakRef

from parallel.device import CopyStream


class _Block:
    """One storage, which several saved tensors may view."""

    def __init__(self, tensor: Tensor, stream: CopyStream) -> None:
        self.stream, self.device = stream, tensor.device
        whole = tensor.new_empty(0).set_(tensor.untyped_storage())
        self.data = stream.host_buffer(whole)
        self.wait: Callable[[], None] = stream.copy(self.data, whole)

    def fetch(self) -> None:
        on_host, self.data = self.data, torch.empty_like(self.data, device=self.device)
        self.wait = self.stream.copy(self.data, on_host)


class _View(NamedTuple):
    block: _Block
    shape: torch.Size
    strides: tuple[int, ...]
    offset: int


class Offloaded:
    """The saved tensors of one micro-batch on one stage."""

    def __init__(self, stream: CopyStream) -> None:
        self._stream = stream
        self._blocks: dict[StorageWeakRef, _Block] = {}

    def saving(self) -> saved_tensors_hooks:
        return saved_tensors_hooks(self._pack, _unpack)

    def fetch(self) -> None:
        """Start all copies back, in the order in which backward needs them."""
        while self._blocks:
            self._blocks.popitem()[1].fetch()

    def _pack(self, tensor: Tensor) -> Tensor | _View:
        if tensor.dim() < 2:  # norm weights, and attention's random state
            return tensor.detach()
        key = StorageWeakRef(tensor.untyped_storage())
        if key not in self._blocks:
            self._blocks[key] = _Block(tensor.detach(), self._stream)
        return _View(self._blocks[key], tensor.shape, tensor.stride(), int(tensor.storage_offset()))


def _unpack(saved: Tensor | _View) -> Tensor:
    if isinstance(saved, Tensor):
        return saved
    saved.block.wait()
    return saved.block.data.as_strided(saved.shape, saved.strides, saved.offset)
