"""Seconds for one micro-batch on one rank, from the work that each block's spec states."""

from collections.abc import Iterable
from typing import NamedTuple

from model.blocks.costs import Effort, Load
from parallel.planner.hardware import hardware_of
from parallel.planner.state import Count
from parallel.setup import Setup


class Passes(NamedTuple):
    forward: float = 0.0
    backward_input: float = 0.0
    backward_weight: float = 0.0


class Times:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.hardware, work = setup, hardware_of(setup), setup.workload
        self._element = work.element
        self._hidden = work.between(setup.architecture.hidden_size)
        self._all_rows = work.whole(setup.architecture.hidden_size)

    def block(self, effort: Effort, parameters: Count, saved_bytes: int) -> Passes:
        setup, hardware = self.setup, self.hardware
        copy = saved_bytes / hardware.host_bytes if setup.offload else 0.0
        forward = self._beside(self._seconds(effort.forward), copy)
        backward = self._beside(self._seconds(effort.backward_input), copy)
        deferred = self._seconds(effort.backward_weight)
        if setup.shard != "full":
            return Passes(forward, backward, deferred)
        # FSDP gathers a block's weights for both passes, and scatters its gradients.
        moved = (parameters.held - parameters.held_part) / hardware.dp_bytes
        gather = self._element * moved
        scatter = 4 * (parameters.trained - parameters.trained_part) / hardware.dp_bytes
        return Passes(
            self._beside(forward, gather), self._beside(backward + deferred, gather + scatter)
        )

    def stage(self, blocks: Iterable[Passes], remote_states: int) -> Passes:
        """`remote_states` hidden states come from, or go to, another rank in each pass."""
        executor = self.hardware.dispatch
        if not self.hardware.asynchronous:  # the core copies each message to or from its socket
            executor += remote_states * (self.hardware.latency + self._stream(5 * self._hidden))
        own = Passes(executor, executor, self.hardware.dispatch / 2)
        return Passes(*map(sum, zip(own, *blocks, strict=True)))

    def link(self, states: int) -> float:
        return self.hardware.latency + states * self._hidden / self.hardware.link_bytes

    def update(self, own: Count, shared: Count) -> float:
        """After the last backward: summing gradients, their norm, and AdamW.

        Of its `own` parameters, a rank sums those that are `shared` across pp.
        """
        setup, hardware = self.setup, self.hardware
        time = self._stream(28 * own.updated(setup.shard))
        time += 4 * shared.updated(setup.shard) / hardware.link_bytes
        if setup.shard != "full":
            size = 8 if setup.shard == "none" else 4 + self._element
            time += size * (own.trained - own.trained_part) / hardware.dp_bytes
        return time

    def _seconds(self, load: Load) -> float:
        hardware = self.hardware
        fused = 0.5 if self.setup.compile else 1.0  # what is left of elementwise traffic
        compute = (
            self._beside(load.products / hardware.matmul_flops, self._stream(load.accumulated))
            + load.attention / hardware.attention_flops
            + fused * self._stream(load.elementwise)
        )
        issued = self._beside(compute, load.operations * hardware.dispatch)
        leaving = load.exchanged * (1 - 1 / self.setup.ep)
        all_to_alls = load.exchanges * hardware.latency + leaving / hardware.ep_bytes
        return issued + load.tp_sums * self._tp_sum() + all_to_alls

    def _stream(self, size: float) -> float:
        return size / self.hardware.memory_bytes

    def _tp_sum(self) -> float:
        """An all-reduce of one hidden state, or the gather and the scatter that stand for it."""
        if self.setup.tp == 1:
            return 0.0
        moved = 2 * self._all_rows * (1 - 1 / self.setup.tp)
        return self.hardware.latency + moved / self.hardware.tp_bytes

    def _beside(self, compute: float, other: float) -> float:
        return max(compute, other) if self.hardware.asynchronous else compute + other
