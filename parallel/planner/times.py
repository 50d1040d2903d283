"""Seconds for one micro-batch on one rank, from the work that each block's spec states."""

from collections.abc import Iterable
from typing import NamedTuple

from model.blocks.costs import Effort, Load
from parallel.planner.hardware import CPU_GROUP_BYTES, SLOWED, Bandwidths, hardware_of
from parallel.planner.state import Count
from parallel.setup import Setup


class Passes(NamedTuple):
    forward: float = 0.0
    backward_input: float = 0.0
    backward_weight: float = 0.0


class Spent(NamedTuple):
    """Seconds by their cause. The last six are communication that no compute hides."""

    compute: float = 0.0
    bubble: float = 0.0
    pp: float = 0.0
    dp: float = 0.0
    cp: float = 0.0
    tp: float = 0.0
    ep: float = 0.0
    offload: float = 0.0


def summed(parts: Iterable[Spent], factor: float = 1.0) -> Spent:
    return Spent(*(factor * sum(column) for column in zip(*parts, strict=True)))


class Times:
    def __init__(self, setup: Setup) -> None:
        self.setup, self.hardware, work = setup, hardware_of(setup), setup.workload
        self.bandwidths, self._element = Bandwidths(setup), work.element
        self._hidden = work.between(setup.architecture.hidden_size)
        self._all_rows = work.whole(setup.architecture.hidden_size)

    def block(
        self, effort: Effort, parameters: Count, saved_bytes: int, has_backward: bool
    ) -> tuple[Passes, Spent]:
        loads = [self._load(load) for load in vars(effort).values()]
        forward, backward, deferred = map(sum, loads)
        spent = summed(loads)
        if self.setup.offload:
            copy = saved_bytes / self.hardware.host_bytes
            forward, backward = self._beside(forward, copy), self._beside(backward, copy)
            spent = spent._replace(offload=forward + backward + deferred - sum(spent))
        if self.setup.shard != "full":
            return Passes(forward, backward, deferred), spent
        # FSDP gathers a block's weights for both passes, and scatters its gradients.
        gather = self._element * self._over_dp(*parameters.held_elsewhere)
        scatter = 4 * self._over_dp(*parameters.trained_elsewhere)
        backward = self._beside(backward + deferred, gather + scatter) * has_backward
        passes = Passes(self._beside(forward, gather), backward)
        return passes, spent._replace(dp=sum(passes) - sum(spent))

    def hideable(self, effort: Effort) -> tuple[float, float]:
        """The seconds that the device is idle in a forward's all-to-alls, and in a backward's."""

        def seconds(load: Load) -> float:
            cp = self._idle(load.cp_exchanges, load.cp_bytes, self.setup.cp, self.bandwidths.cp)
            ep = self._idle(load.ep_exchanges, load.ep_bytes, self.setup.ep, self.bandwidths.ep)
            node = self._idle(0, load.node_bytes, self.setup.ep_on_node, self.bandwidths.node)
            return cp + ep + node

        return seconds(effort.forward), seconds(effort.backward_input)

    def stage(self, blocks: Iterable[Passes], remote_states: int) -> Passes:
        """`remote_states` hidden states come from, or go to, another rank in each pass."""
        executor = self.hardware.dispatch
        if not self.hardware.asynchronous:  # the core copies each message to or from its socket
            executor += remote_states * (self.hardware.latency + self._stream(5 * self._hidden))
        own = Passes(executor, executor, self.hardware.dispatch / 2)
        return Passes(*map(sum, zip(own, *blocks, strict=True)))

    def link(self, states: int, bandwidth: float) -> float:
        return self.hardware.latency + states * self._hidden / bandwidth

    def update(self, own: Count, shared: Count) -> Spent:
        """After the last backward: summing gradients, their norm, and the optimizer's update.

        `own` counts all the rank's parameters, and `shared` those that are also summed across pp.
        """
        setup = self.setup
        size = {"none": 8, "optimizer": 4 + self._element, "full": 0}[setup.shard]
        return Spent(
            compute=self._stream(own.update_bytes),
            pp=4 * shared.updated(setup.shard) / self.bandwidths.pp(0, setup.pp - 1),
            dp=size * self._over_dp(*own.trained_elsewhere),
        )

    def transforms(self, flops: float, moved: float) -> Spent:
        """An optimizer's products, and the bytes of whole matrices that travel beside them."""
        compute = flops / self.hardware.matmul_flops
        return Spent(compute, dp=self._beside(compute, moved / self.bandwidths.stage) - compute)

    def _load(self, load: Load) -> Spent:
        setup, hardware, rates = self.setup, self.hardware, self.bandwidths
        fused = 0.5 if setup.compile else 1.0  # what is left of elementwise traffic
        products = load.products + load.fp8_products / hardware.fp8_gain
        compute = (
            self._beside(products / hardware.matmul_flops, self._stream(load.accumulated))
            + load.attention / hardware.attention_flops
            + fused * self._stream(load.elementwise)
        )
        # An all-reduce of a hidden state costs as much as the gather and scatter that replace it.
        tp_bytes, chunks = 2 * self._all_rows * load.tp_sums, setup.workload.tp_chunks
        tp = self._collectives(chunks * load.tp_sums, tp_bytes, setup.tp, rates.tp)
        if hardware.asynchronous:  # all chunks but one travel beside a product
            tp -= (1 - SLOWED) * (1 - 1 / chunks) * min(tp, products / hardware.matmul_flops)
        operations = load.operations + (chunks - 1) * load.tp_sums
        return Spent(
            compute=self._beside(compute, operations * hardware.dispatch),
            cp=self._collectives(load.cp_exchanges, load.cp_bytes, setup.cp, rates.cp),
            tp=tp,
            ep=self._collectives(load.ep_exchanges, load.ep_bytes, setup.ep, rates.ep)
            + self._collectives(0, load.node_bytes, setup.ep_on_node, rates.node),
        )

    def _collectives(self, count: float, size: float, ranks: int, bandwidth: float) -> float:
        """A rank's own share of the `size` bytes stays where it is."""
        return (ranks > 1) * (count * self.hardware.latency + size * (1 - 1 / ranks) / bandwidth)

    def _idle(self, count: float, size: float, ranks: int, bandwidth: float) -> float:
        if self.hardware.asynchronous:
            return self._collectives(0, size, ranks, bandwidth)
        copying = self._collectives(count, size, ranks, CPU_GROUP_BYTES)  # a core's own work
        return max(0.0, self._collectives(count, size, ranks, bandwidth) - copying)

    def _over_dp(self, dense: float, experts: float) -> float:
        return dense / self.bandwidths.dp + experts / self.bandwidths.edp

    def _stream(self, size: float) -> float:
        return size / self.hardware.memory_bytes

    def _beside(self, compute: float, other: float) -> float:
        return max(compute, other) if self.hardware.asynchronous else compute + other
