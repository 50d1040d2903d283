"""The one place where matrices get their gradients: in place, in fp32, now or later."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor

Work = list[Callable[[], None]]


class WeightGradients:
    def __init__(self) -> None:
        self._deferred: Work | None = None

    @contextmanager
    def deferring(self) -> Iterator[Work]:
        """Split a backward pass: collect its weight work instead of doing it."""
        self._deferred = []
        try:
            yield self._deferred
        finally:
            self._deferred = None

    def add(self, weight: Tensor, add_into: Callable[[Tensor], None]) -> Tensor | None:
        """Have `add_into` add to the weight's gradient. Returns what autograd should see."""
        total, for_autograd = gradient_buffer(weight)
        if self._deferred is None or for_autograd is not None:
            add_into(total)
        else:
            self._deferred.append(partial(add_into, total))
        return for_autograd


def gradient_buffer(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """The fp32 tensor to add to, and the same again if it has to go through autograd.

    Under FSDP a gathered weight has no lasting gradient, and FSDP takes each one from autograd.
    """
    if weight.grad is not None:
        return weight.grad, None
    fresh = torch.zeros_like(weight, dtype=torch.float32)
    return fresh, fresh
