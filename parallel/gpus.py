"""Common GPUs by their makers' data sheets, in the nodes that they are usually sold in."""

from typing import NamedTuple


class Gpu(NamedTuple):
    name: str  # as `cluster.gpu` takes it
    marks: tuple[str, ...]  # the words in the name that its driver reports
    memory_gib: int  # what torch reports, rounded down
    bf16_tflops: float  # dense, as are the next two
    fp8_tflops: float | None
    fp32_tflops: float
    memory_gbs: float  # GB/s
    node_gbs: float  # GB/s one way to the other GPUs of its node: NVLink, or else PCIe
    network_gbps: float  # Gbit/s to other nodes, for each GPU
    capability: int  # the major compute capability
    per_node: int = 8

    @property
    def has_nvlink(self) -> bool:
        return self.node_gbs > 64  # the most that PCIe 5 carries


# Where two names overlap, the more particular comes first.
GPUS = (
    Gpu("H100-PCIe", ("H100", "PCIe"), 79, 756, 1513, 51, 2000, 64, 100, 9),
    Gpu("H100-NVL", ("H100", "NVL"), 93, 835, 1671, 60, 3900, 64, 100, 9),
    Gpu("H200-NVL", ("H200", "NVL"), 139, 835, 1671, 60, 4800, 64, 100, 9),
    Gpu("H100", ("H100",), 79, 989, 1979, 67, 3350, 450, 400, 9),
    Gpu("H800", ("H800",), 79, 989, 1979, 67, 3350, 200, 400, 9),
    Gpu("H200", ("H200",), 139, 989, 1979, 67, 4800, 450, 400, 9),
    Gpu("GB200", ("GB200",), 184, 2500, 5000, 80, 8000, 900, 400, 10, per_node=4),
    Gpu("B200", ("B200",), 178, 2250, 4500, 75, 7700, 900, 400, 10),
    Gpu("A100-40-PCIe", ("A100", "PCIE", "40GB"), 39, 312, None, 19.5, 1555, 32, 100, 8),
    Gpu("A100-80-PCIe", ("A100", "PCIe"), 79, 312, None, 19.5, 1935, 32, 100, 8),
    Gpu("A100-40", ("A100", "40GB"), 39, 312, None, 19.5, 1555, 300, 200, 8),
    Gpu("A100-80", ("A100",), 79, 312, None, 19.5, 2039, 300, 200, 8),
    Gpu("L40S", ("L40S",), 44, 362, 733, 91.6, 864, 32, 100, 8),
    Gpu("L40", ("L40",), 44, 181, 362, 90.5, 864, 32, 100, 8),
    Gpu("L4", ("L4",), 21, 121, 242, 30.3, 300, 32, 100, 8),
    Gpu("A40", ("A40",), 44, 150, None, 37.4, 696, 32, 100, 8),
    Gpu("A10", ("A10",), 21, 125, None, 31.2, 600, 32, 100, 8),
    Gpu("RTXA6000", ("RTX", "A6000"), 47, 155, None, 38.7, 768, 32, 25, 8),
    Gpu("RTX6000-Ada", ("RTX", "6000", "Ada"), 47, 364, 728, 91.1, 960, 32, 25, 8),
    Gpu("RTXPRO6000", ("RTX", "PRO", "6000"), 94, 504, 1008, 126, 1792, 64, 25, 12),
    # GeForce cards cannot write to each other, so each byte crosses PCIe twice, through the host.
    # Their rates are those with fp32 sums, which are half of the advertised ones.
    Gpu("RTX3090", ("RTX", "3090"), 23, 71, None, 35.6, 936, 16, 10, 8),
    Gpu("RTX4090", ("RTX", "4090"), 23, 165, 330, 82.6, 1008, 16, 10, 8),
    Gpu("RTX5090", ("RTX", "5090"), 31, 209, 419, 105, 1792, 32, 10, 12),
)
GROUPED_PRODUCTS = (9, 10)  # the capabilities for which torch has a grouped kernel
ASSUMED = "H100"  # used if `cluster.gpu` is unset and no known GPU is present
UNKNOWN_NODE_GBS = 32  # but a GPU that may be any other gets the links of PCIe 4


def gpu_named(name: str) -> Gpu | None:
    return next((gpu for gpu in GPUS if gpu.name.lower() == name.lower()), None)


def gpu_reported_as(device_name: str) -> Gpu | None:
    words = device_name.replace("-", " ").split()
    known = (gpu for gpu in GPUS if set(gpu.marks) <= set(words))
    return None if "Laptop" in words else next(known, None)
