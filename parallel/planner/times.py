"""Seconds for one micro-batch on one rank, from the FLOPs, bytes and messages of each block."""

import math
from typing import NamedTuple

from model.parameters import head_chunk_tokens
from parallel.planner.activations import Activations
from parallel.planner.flops import attention_flops, decoder_weights
from parallel.planner.hardware import hardware_of
from parallel.planner.state import StateSizes
from parallel.setup import Setup


class Passes(NamedTuple):
    forward: float = 0.0
    backward_input: float = 0.0
    backward_weight: float = 0.0


def _total(*parts: Passes) -> Passes:
    return Passes(*map(sum, zip(*parts, strict=True)))


class Times:
    def __init__(self, setup: Setup, sizes: Activations, weights: StateSizes) -> None:
        self.setup, self.sizes, self.weights = setup, sizes, weights
        self.hardware = hardware_of(setup)
        self._fused = 0.5 if setup.compile else 1.0  # what is left of elementwise traffic
        layer, embedding = self._decoder(), self._embedding()
        blocks = {
            "E": embedding,
            "t": layer,
            "m": _total(embedding, self._join(), layer),
            "L": self._head(),
        }
        self._blocks = {kind: self._sharded(kind, passes) for kind, passes in blocks.items()}

    def stage(self, kinds: str, remote_states: int) -> Passes:
        """`remote_states` hidden states come from, or go to, another rank in each pass."""
        executor = self.hardware.dispatch / 8
        if not self.hardware.asynchronous:  # the core copies each message to or from its socket
            executor += remote_states * (
                self.hardware.latency + self._stream(5 * self.sizes.hidden)
            )
        own = Passes(executor, executor, self.hardware.dispatch / 16)
        return _total(own, *(self._blocks[kind] for kind in kinds))

    def link(self, states: int) -> float:
        return self.hardware.latency + states * self.sizes.hidden / self.hardware.link_bytes

    def update(self, parameters: int, shares_embedding: bool) -> float:
        """After the last backward: summing gradients, their norm, and AdamW."""
        setup, hardware = self.setup, self.hardware
        time = self._stream(28 * self.weights.updated(parameters))
        if setup.shard != "full":
            size = 8 if setup.shard == "none" else 4 + self.sizes.element
            time += size * parameters * (1 - 1 / setup.dp) / hardware.dp_bytes
        if shares_embedding:
            time += 4 * self.weights.updated(self.weights.embedding) / hardware.link_bytes
        return time

    def _decoder(self) -> Passes:
        sizes, model = self.sizes, self.setup.architecture
        weights = decoder_weights(model) / self.setup.tp
        products = self._multiply(weights)
        flops = sizes.tokens * attention_flops(model, self.setup.seq_len) / self.setup.tp
        attention = flops / self.hardware.attention_flops
        # How often the norms, residuals, RoPE and SwiGLU read or write a tensor of each size.
        onward = self._fused * self._stream(18 * sizes.hidden + 6 * sizes.qkv + 6 * sizes.ffn)
        back = self._fused * self._stream(30 * sizes.hidden + 7 * sizes.qkv + 14 * sizes.ffn)
        forward = self._dispatched(products + attention + onward) + 2 * self._tp_sum()
        backward = self._dispatched(products + 2.2 * attention + back) + 2 * self._tp_sum()
        again = {"none": 0.0, "selective": onward / 2, "full": forward}[self.setup.recompute]
        regather = self._tp_sum() if self.setup.sequence_parallel else 0.0
        copy = sizes.blocks["t"].saved / self.hardware.host_bytes if self.setup.offload else 0.0
        later = self._accumulate(weights) + regather
        return Passes(self._beside(forward, copy), self._beside(backward + again, copy), later)

    def _embedding(self) -> Passes:
        rows = self._dispatched(self._stream(6 * self.sizes.all_rows), layers=0.2)
        return Passes(rows + self._tp_sum(), self._dispatched(0, layers=0.1), rows)

    def _join(self) -> Passes:
        """The norms and the projection with which an `m` block starts."""
        rows = self.setup.boundary_shape[0] / self.sizes.tokens
        product = self._multiply(2 * self.setup.architecture.hidden_size**2 * rows)
        passes = self._dispatched(product + self._stream(20 * self.sizes.hidden), layers=0.4)
        return Passes(passes, passes, product)

    def _head(self) -> Passes:
        """Its forward does the backward's products too."""
        sizes = self.sizes
        weights = sizes.vocabulary * self.setup.architecture.hidden_size
        logits = 4 * sizes.tokens * sizes.vocabulary
        chunks = math.ceil(sizes.tokens / head_chunk_tokens(sizes.tokens))
        products = 2 * self._multiply(weights) + self._accumulate(weights, chunks)
        forward = (
            self._dispatched(products + self._fused * self._stream(9 * logits)) + self._tp_sum()
        )
        backward = self._dispatched(self._stream(12 * sizes.hidden), layers=0.3)
        return Passes(sizes.depths * forward, sizes.depths * backward)

    def _sharded(self, kind: str, passes: Passes) -> Passes:
        """FSDP gathers a block's weights for both passes, and scatters its gradients."""
        if self.setup.shard != "full":
            return passes
        moved = self.weights.used_by(kind) * (1 - 1 / self.setup.dp) / self.hardware.dp_bytes
        gather, scatter = self.sizes.element * moved, 4 * moved
        backward = passes.backward_input + passes.backward_weight
        return Passes(
            self._beside(passes.forward, gather), self._beside(backward, gather + scatter)
        )

    def _multiply(self, weights: float) -> float:
        return 2 * self.sizes.tokens * weights / self.hardware.matmul_flops

    def _accumulate(self, weights: float, parts: int = 1) -> float:
        """A weight gradient: each part is added to the fp32 sum."""
        return self._beside(self._multiply(weights), self._stream(parts * 8 * weights))

    def _stream(self, size: float) -> float:
        return size / self.hardware.memory_bytes

    def _tp_sum(self) -> float:
        """An all-reduce of one hidden state, or the gather and the scatter that stand for it."""
        if self.setup.tp == 1:
            return 0.0
        moved = 2 * self.sizes.all_rows * (1 - 1 / self.setup.tp)
        return self.hardware.latency + moved / self.hardware.tp_bytes

    def _dispatched(self, time: float, layers: float = 1.0) -> float:
        return self._beside(time, layers * self.hardware.dispatch)

    def _beside(self, compute: float, other: float) -> float:
        return max(compute, other) if self.hardware.asynchronous else compute + other
