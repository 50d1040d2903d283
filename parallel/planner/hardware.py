"""The speeds that plans assume. They are fixed, so that every node makes the same plan."""

from dataclasses import dataclass, replace

from parallel.setup import Setup


@dataclass(frozen=True)
class Hardware:
    """Sustained rates of one rank, a second; and delays, in seconds."""

    peak_flops: float  # the data sheet's, to which parallel.device_tflops compares
    matmul_flops: float
    attention_flops: float
    memory_bytes: float
    link_bytes: float  # to other pipeline ranks
    dp_bytes: float
    tp_bytes: float
    ep_bytes: float
    host_bytes: float  # for offloading
    latency: float  # of one message
    dispatch: float  # the host's time to issue one operation, such as a norm or a projection
    # A GPU computes while its host dispatches and its links move data. A CPU core does all three.
    asynchronous: bool


# One AVX2 server core, with its peers on the same machine. Check: `benchmarks.planner passes`.
_CPU = Hardware(
    peak_flops=0.1e12,
    matmul_flops=0.09e12,
    attention_flops=0.028e12,
    memory_bytes=12e9,
    link_bytes=2e9,
    dp_bytes=1e9,
    tp_bytes=1e9,
    ep_bytes=1e9,
    host_bytes=5e9,
    latency=1e-3,  # gloo's threads take turns with the compute
    dispatch=68.75e-6,
    asynchronous=False,
)
# An H100 SXM in bf16, with NVLink inside a node and 400 Gbit/s for the rest. Not measured.
_GPU = Hardware(
    peak_flops=989e12,
    matmul_flops=680e12,
    attention_flops=330e12,
    memory_bytes=2.6e12,
    link_bytes=45e9,
    dp_bytes=45e9,
    tp_bytes=350e9,
    ep_bytes=350e9,
    host_bytes=45e9,
    latency=20e-6,
    dispatch=62.5e-6,
    asynchronous=True,
)
_GPUS_A_NODE = 8
_GPU_FP32 = replace(_GPU, peak_flops=67e12, matmul_flops=50e12, attention_flops=25e12)


def hardware_of(setup: Setup) -> Hardware:
    hardware = _CPU if setup.device == "cpu" else _GPU if setup.precision == "bf16" else _GPU_FP32
    if setup.device_tflops:
        # A device with more arithmetic has about that much more memory bandwidth.
        scale = setup.device_tflops * 1e12 / hardware.peak_flops
        hardware = replace(
            hardware,
            peak_flops=hardware.peak_flops * scale,
            matmul_flops=hardware.matmul_flops * scale,
            attention_flops=hardware.attention_flops * scale,
            memory_bytes=hardware.memory_bytes * scale,
        )
    if setup.matmul_tflops:
        scale = setup.matmul_tflops * 1e12 / hardware.matmul_flops
        hardware = replace(
            hardware,
            matmul_flops=hardware.matmul_flops * scale,
            attention_flops=hardware.attention_flops * scale,
        )
    ep_bytes = hardware.ep_bytes if setup.ep <= _GPUS_A_NODE else hardware.dp_bytes
    return replace(
        hardware,
        ep_bytes=_bytes_a_second(setup.ep_gbps) or ep_bytes,
        link_bytes=_bytes_a_second(setup.link_gbps) or hardware.link_bytes,
        dp_bytes=_bytes_a_second(setup.dp_gbps) or hardware.dp_bytes,
        tp_bytes=_bytes_a_second(setup.tp_gbps) or hardware.tp_bytes,
    )


def _bytes_a_second(gbps: float | None) -> float:
    return (gbps or 0) * 1e9 / 8
