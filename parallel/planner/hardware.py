"""The speeds that plans assume. They are fixed, so that every node makes the same plan."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from parallel.gpus import ASSUMED, UNKNOWN_NODE_GBS, Gpu, gpu_named
from parallel.setup import Setup

# The shares of a data sheet's figures that a GPU sustains. They are estimates, not measurements.
_MATMUL = {"bf16": 0.69, "fp32": 0.75}
_ATTENTION = {"bf16": 0.33, "fp32": 0.37}
_MEMORY, _NODE, _NETWORK = 0.78, 0.78, 0.9
_FP8 = 0.85  # fp8 sustains this fraction of bf16's share
_LINK_BYTES = 50e9  # about what the two thread blocks of a pipeline transfer can move
# A transfer holds some SMs, so the products beside it need a second wave: up to twice their time
# (pytorch issue 143988). Half of that is assumed, for the two thirds of a pass that are products.
SLOWED = 1 / 3


class Network(NamedTuple):
    """The bandwidth of a group of ranks, by the links that it crosses. Ranks fill nodes in order.

    A group is `size` ranks, each `stride` after the last. Rates are a rank's, in bytes/s.
    """

    ranks: int
    per_node: int
    inside: float  # within one node
    between: float  # between nodes, through the rank's own network adapter

    def ring(self, size: int, stride: int) -> float:
        """The bandwidth of a ring collective. NCCL uses the adapters of all members on a node."""
        near = self._on_one_node(size, stride)
        return self.inside if near == size else min(self.inside, near * self.between)

    def all_to_all(self, size: int, stride: int) -> float:
        """A rank sends to its node's members and to the others at the same time."""
        near = self._on_one_node(size, stride)
        if near == size:
            return self.inside
        return (size - 1) / max((size - near) / self.between, (near - 1) / self.inside)

    def pair(self, first: int, second: int, stride: int) -> float:
        """The bandwidth between two blocks of `stride` ranks, such as two pipeline ranks."""
        lowest, highest = min(first, second) * stride, (max(first, second) + 1) * stride - 1
        return self.inside if lowest // self.per_node == highest // self.per_node else self.between

    def _on_one_node(self, size: int, stride: int) -> int:
        """The fewest members of any such group that share a node."""
        if self.ranks <= self.per_node:
            return size
        return max(1, math.gcd(self.per_node, size * stride) // stride)


@dataclass(frozen=True)
class Hardware:
    """One rank's sustained rates per second, and its delays in seconds."""

    peak_flops: float  # the data sheet's, to which MFU and parallel.device_tflops compare
    matmul_flops: float
    attention_flops: float
    memory_bytes: float
    host_bytes: float  # for offloading
    latency: float  # of one message
    dispatch: float  # the host's time to issue one operation, such as a norm or a projection
    # A GPU computes while its host dispatches and its links move data. A CPU core does all three.
    asynchronous: bool
    fp8_gain: float = 1.0  # how many times faster a matrix product is in fp8


# One AVX2 server core, with its peers on the same machine. Check: `benchmarks.planner passes`.
_CPU = Hardware(
    peak_flops=0.1e12,
    matmul_flops=0.09e12,
    attention_flops=0.028e12,
    memory_bytes=12e9,
    host_bytes=5e9,
    latency=1e-3,  # gloo's threads take turns with the compute
    dispatch=68.75e-6,
    asynchronous=False,
)
_CPU_PAIR_BYTES, CPU_GROUP_BYTES = 2e9, 1e9


def gpu_of(setup: Setup) -> Gpu:
    gpu = gpu_named(setup.gpu or ASSUMED)
    assert gpu
    return gpu._replace(node_gbs=UNKNOWN_NODE_GBS) if setup.links_unknown else gpu


def hardware_of(setup: Setup) -> Hardware:
    hardware = _CPU if setup.device == "cpu" else _on_gpu(gpu_of(setup), setup.precision)
    products = "matmul_flops", "attention_flops"
    if tflops := setup.speeds.device_tflops:
        # A device with more arithmetic has about that much more memory bandwidth.
        scale = tflops * 1e12 / hardware.peak_flops
        hardware = _scaled(hardware, scale, "peak_flops", "memory_bytes", *products)
    if tflops := setup.speeds.matmul_tflops:
        hardware = _scaled(hardware, tflops * 1e12 / hardware.matmul_flops, *products)
    return hardware


def _scaled(hardware: Hardware, scale: float, *rates: str) -> Hardware:
    return replace(hardware, **{rate: getattr(hardware, rate) * scale for rate in rates})


class Bandwidths:
    """A rank's bytes a second in each of its groups. A measured `parallel.*_gbps` comes first."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._stage_ranks = setup, setup.dp * setup.cp * setup.tp
        self._network = network = _network_of(setup)
        tp, ep = setup.tp, setup.ep
        self.tp = _bytes(setup.speeds.tp_gbps) or network.ring(tp, 1)
        self.cp = _bytes(setup.speeds.cp_gbps) or network.all_to_all(setup.cp, tp)
        self.ep = _bytes(setup.speeds.ep_gbps) or network.all_to_all(ep, 1)
        self.node = network.inside
        self.dp = _bytes(setup.speeds.dp_gbps) or network.ring(self._stage_ranks // tp, tp)
        self.stage = _bytes(setup.speeds.dp_gbps) or network.all_to_all(self._stage_ranks, 1)
        self.edp = _bytes(setup.speeds.dp_gbps) or network.ring(self._stage_ranks // ep, ep)

    def pp(self, first: int, second: int) -> float:
        if self._setup.speeds.link_gbps or self._setup.device == "cpu":
            return _bytes(self._setup.speeds.link_gbps) or _CPU_PAIR_BYTES
        return min(self._network.pair(first, second, self._stage_ranks), _LINK_BYTES)


def _on_gpu(gpu: Gpu, precision: str) -> Hardware:
    precision = "bf16" if precision == "fp8" else precision  # fp8_gain covers fp8's products
    peak = 1e12 * (gpu.fp32_tflops if precision == "fp32" else gpu.bf16_tflops)
    return Hardware(
        peak_flops=peak,
        matmul_flops=_MATMUL[precision] * peak,
        attention_flops=_ATTENTION[precision] * peak,
        memory_bytes=_MEMORY * 1e9 * gpu.memory_gbs,
        host_bytes=min(45e9, 0.7e9 * max(gpu.node_gbs, 32)),  # PCIe 5, or 4
        latency=20e-6,
        dispatch=62.5e-6,
        asynchronous=True,
        fp8_gain=_FP8 * (gpu.fp8_tflops or 0) / gpu.bf16_tflops or 1.0,
    )


def _network_of(setup: Setup) -> Network:
    ranks = setup.world_size
    if setup.device == "cpu":
        return Network(ranks, ranks, CPU_GROUP_BYTES, CPU_GROUP_BYTES)
    gpu = gpu_of(setup)
    between = _NETWORK * _bytes(setup.speeds.network_gbps or gpu.network_gbps)
    return Network(ranks, setup.node_size, _NODE * 1e9 * gpu.node_gbs, between)


def _bytes(gbps: float | None) -> float:
    return (gbps or 0) * 1e9 / 8
