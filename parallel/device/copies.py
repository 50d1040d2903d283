"""Copies between host and device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor


class CopyStream:
    """Beside the compute on an accelerator, with a stream for each direction; at once on a CPU."""

    def __init__(self, device: torch.device) -> None:
        self.beside_compute = device.type != "cpu"
        if self.beside_compute:
            self._streams = torch.get_device_module(device)
            self._out, self._back = self._streams.Stream(device), self._streams.Stream(device)

    def host_buffer(self, like: Tensor) -> Tensor:
        return torch.empty_like(like, device="cpu", pin_memory=self.beside_compute)

    def copy(self, target: Tensor, source: Tensor) -> Callable[[], None]:
        return self.copy_all([target], [source])

    def copy_all(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> Callable[[], None]:
        """Start the copies. The result makes later compute wait for them; the host never does.

        Keep the tensors on the device until you have called it.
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
