"""The one place where matrices get their gradients: in place, in fp32, now or later."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor


class Deferred(NamedTuple):
    """One weight's gradient, still to be made."""

    run: Callable[[], None]
    prefetch: Callable[[], None]  # starts what `run` would wait for


Work = list[Deferred]


class WeightGradients:
    def __init__(self) -> None:
        self._work: Work | None = None

    @property
    def deferred(self) -> bool:
        return self._work is not None

    @contextmanager
    def deferring(self) -> Iterator[Work]:
        """Split a backward pass: collect its weight gradients, for `run_deferred`."""
        self._work = []
        try:
            yield self._work
        finally:
            self._work = None

    def add(
        self,
        weight: Tensor,
        add_into: Callable[[Tensor], None],
        prefetch: Callable[[], None] = lambda: None,
    ) -> Tensor | None:
        """Have `add_into` add to the weight's gradient. Returns what autograd should see."""
        total, for_autograd = gradient_buffer(weight)
        if self._work is None or for_autograd is not None:
            add_into(total)
        else:
            self._work.append(Deferred(partial(add_into, total), prefetch))
        return for_autograd


@torch.no_grad()
def run_deferred(work: Work) -> None:
    """Run the deferred gradients in order, freeing each one's tensors and prefetching the next."""
    while work:
        for item in work[:2]:
            item.prefetch()
        work.pop(0).run()


def gradient_buffer(weight: Tensor) -> tuple[Tensor, Tensor | None]:
    """The fp32 tensor to add to, and the same again if it has to go through autograd.

    Under FSDP a gathered weight has no lasting gradient, and FSDP takes each one from autograd.
    """
    if weight.grad is not None:
        return weight.grad, None
    fresh = torch.zeros_like(weight, dtype=torch.float32)
    return fresh, fresh
