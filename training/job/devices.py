"""A job's devices: their kind, each rank's share of one, and the cluster that a plan is for."""

import math
from dataclasses import asdict

from conf.schema import Config
from conf.values import with_keys
from model.assembled import block_parameters
from model.attention_kernels import FLA, check_fla
from model.parameters import stored_tensors
from parallel.gpus import ASSUMED, GPUS, Gpu, gpu_named, gpu_reported_as
from parallel.planner import Plan
from parallel.planner.hardware import gpu_of
from parallel.planner.state import StateSizes
from parallel.setup import Setup
from support.errors import UserError
from support.log import log
from support.text import counted, format_bytes
from training.job import machine
from training.job.machine import GIB
from training.job.placement import Placement

# These can be planned for on any machine. Any other is accepted where torch has one.
_ACCELERATORS = ("cuda", "npu", "xpu", "hpu", "mlu", "musa", "mtia")
_GPU_RESERVE_GIB = 4  # for the CUDA context, NCCL and the allocator's overhead
_NVLINK_PEER_GIB = 0.4  # NCCL's buffers for each NVLink peer of an all-to-all
_LEAST_SHARE = 2 * GIB  # the least memory that a rank needs of a shared GPU


def visible_gpus(device: str) -> int:
    """How many devices of the kind that `train.device` asks for this machine has."""
    if device == "cpu":
        return 0
    count = machine.gpu_count("cuda" if device == "auto" else device)
    if not count and device not in ("auto", *_ACCELERATORS):
        raise UserError(
            f"train.device is {device!r}, and torch has no such device here\n"
            "Set it to auto, cpu, cuda, or another accelerator's type, such as npu or xpu."
        )
    return count


def choose_precision(precision: str, device: str) -> str:
    if precision != "auto":
        return precision
    # When planning for GPUs that this machine lacks, assume that they have fast bf16.
    fast = device != "cpu" and (not machine.gpu_count(device) or machine.gpu_has_bf16(device))
    return "bf16" if fast else "fp32"


def check_fp8(config: Config) -> None:
    """Refuse fp8 on a GPU that lacks it.

    A CPU is allowed, as its emulation is useful for checks.
    """
    device, gpu = config.train.device, known_gpu(config)
    if config.train.precision != "fp8" or device == "cpu":
        return
    name = gpu.name if gpu and not gpu.fp8_tflops else None
    if not config.cluster.gpu and machine.gpu_count(device) and not machine.gpu_has_fp8(device):
        name = machine.gpu_name(device)
    if name:
        raise UserError(
            f"train.precision=fp8 cannot run on {name}: it needs an L40S, an H100, or a later "
            "GPU of NVIDIA's\nSet train.precision=bf16."
        )


def local_ranks(config: Config, outer: Placement | None) -> int:
    parallel = config.parallel
    assert parallel.dp is not None
    world = parallel.ranks_per_copy * parallel.dp
    return outer.local_size if outer else world // config.launch.nnodes


def gpus_needed(local_ranks: int, outer: Placement | None) -> int:
    """The GPUs that this process must see for each rank to have its own."""
    if outer and outer.launcher == "srun" and machine.gpu_is_bound_to_task():
        return 1
    return outer.local_size if outer else local_ranks


def ranks_per_gpu(config: Config, outer: Placement | None) -> float:
    gpus = config.parallel.share_gpus and visible_gpus(config.train.device)
    return max(1, gpus_needed(local_ranks(config, outer), outer) / gpus) if gpus else 1


def gpu_share_bytes(kind: str, ranks_per_gpu: float) -> int:
    """A rank's share of a GPU, from whole GiB, so that nodes that differ a little plan alike."""
    return machine.gpu_memory_bytes(kind) // GIB * GIB // math.ceil(ranks_per_gpu)


def can_share(kind: str, ranks_per_gpu: float) -> bool:
    return ranks_per_gpu == 1 or gpu_share_bytes(kind, ranks_per_gpu) >= _LEAST_SHARE


def memory_limit_bytes(config: Config, setup: Setup, outer: Placement | None) -> int | None:
    given = config.parallel.memory_limit_gib
    if given and setup.ranks_per_gpu == 1:
        return int(given * GIB)
    if setup.device == "cpu":
        return max(machine.host_memory_bytes() // GIB, 1) * GIB // local_ranks(config, outer)
    is_here = machine.gpu_count(setup.device) and known_gpu(config) == own_gpu(config)
    if not is_here and setup.device != "cuda":
        return None
    own = (
        gpu_share_bytes(setup.device, setup.ranks_per_gpu)
        if is_here
        else gpu_of(setup).memory_gib * GIB
    )
    reserve = min(_GPU_RESERVE_GIB * GIB, max(own // 4 // GIB * GIB, min(own // 2, GIB)))
    reserve += StateSizes(setup).fsdp_stream_bytes()
    reserve += int(_NVLINK_PEER_GIB * GIB) * _nvlink_peers(setup)
    return min(max(own - reserve, 0), int(given * GIB) if given else own)


def _nvlink_peers(setup: Setup) -> int:
    """How many ranks of its own node a rank sends to in the all-to-alls of ep, cp and Muon."""
    gpu = gpu_of(setup)
    if setup.device != "cuda" or setup.ranks_per_gpu > 1 or not gpu.has_nvlink:
        return 0
    node = setup.node_size
    for_matrices = min(setup.world_size // setup.pp, node) - 1 if setup.exchanges_matrices else 0
    return min(setup.ep, node) - 1 + min(setup.cp, math.ceil(node / setup.tp)) - 1 + for_matrices


def limit_is_assumed(config: Config) -> bool:
    """Whether the memory limit is a guess, as neither the keys nor this machine name a GPU."""
    stated = config.cluster.gpu or config.parallel.memory_limit_gib
    return config.train.device == "cuda" and not (stated or machine.gpu_count())


def check_devices(config: Config, setup: Setup, outer: Placement | None) -> None:
    if setup.device == "cpu":
        return
    needed, gpus = gpus_needed(local_ranks(config, outer), outer), visible_gpus(setup.device)
    if outer and needed < outer.local_size and gpus < outer.local_size:
        raise UserError(
            "Slurm shows each task only its own GPU, and NCCL fails if it cannot see the node's "
            "others\nAsk for the GPUs with --gpus-per-node, without --gpus-per-task or --gpu-bind."
        )
    if gpus < (1 if config.parallel.share_gpus else needed):
        others = (
            "fewer ranks, more nodes (launch.nnodes), parallel.share_gpus=true, or " if gpus else ""
        )
        raise UserError(
            f"train.device={setup.device} needs {needed} GPU(s) on this machine, one a rank, and "
            f"it has {gpus}\nUse {others}train.device=cpu."
        )
    if not can_share(setup.device, setup.ranks_per_gpu):
        raise UserError(
            f"{needed} ranks cannot share {counted(gpus, 'GPU')}: each needs at least "
            f"{format_bytes(_LEAST_SHARE)} of one\nUse fewer ranks, or train.device=cpu."
        )
    work = setup.workload
    if any(work.attention_kernel(shape) is FLA for shape in setup.attention_shapes):
        check_fla(work.attention.capability if setup.gpu else 0)  # the ranks know any GPU's


def check_host_memory(setup: Setup, plan: Plan, local_ranks: int) -> None:
    """Check that the host can hold the offload: pinned memory cannot be swapped out."""
    if not setup.offload or setup.device == "cpu":
        return
    by_rank = [plan.offloaded[setup.grid.place(rank)["pp"]] for rank in range(setup.world_size)]
    needed = max(sum(by_rank[n : n + local_ranks]) for n in range(0, len(by_rank), local_ranks))
    if needed > (there := machine.host_memory_bytes()):
        raise UserError(
            f"parallel.offload needs {format_bytes(needed)} of a node's memory, and this one has "
            f"{format_bytes(there)}\nOffload less, with parallel.recompute=full or a smaller "
            "train.micro_batch_size, or spread the ranks over more nodes."
        )


def note_devices(config: Config, setup: Setup, plan: Plan) -> None:
    if setup.device not in ("cpu", "cuda"):
        log.info(
            f"train.device={setup.device} is untested. It takes the portable kernels and torch's "
            "backend for it; `pipeloom doctor` with the same settings checks it."
        )
    if setup.device == "cpu" and setup.precision == "fp8":
        log.info("A CPU only emulates train.precision=fp8, and is slower with it.")
    if setup.ranks_per_gpu > 1:
        log.info(
            f"Up to {math.ceil(setup.ranks_per_gpu)} ranks take turns on a GPU. The results are "
            "those of a GPU each, and the speed is not."
        )
    elif config.parallel.share_gpus and setup.device == "cpu":
        log.info("parallel.share_gpus has no effect: the ranks run on the CPU.")
    if plan.program.paired and not plan.program.pairs(0):
        log.info(
            f"With so few micro-batches, {plan.schedule} pairs no passes on the first rank. Lower "
            "train.micro_batch_size or parallel.pp."
        )
    measured = (speed for key, speed in setup.speeds._asdict().items() if key.endswith("_gbps"))
    if setup.links_unknown and setup.world_size > setup.ranks_per_gpu and not any(measured):
        log.info(
            f"The GPU is unknown, so the plan assumes an {ASSUMED}'s speed, and PCIe 4 without "
            "NVLink. Set cluster.gpu, or the speeds that `pipeloom doctor` prints."
        )
    given = (config.parallel.memory_limit_gib or 0) * GIB
    if (gpu := known_gpu(config)) and given > gpu.memory_gib * GIB:
        log.info(f"parallel.memory_limit_gib exceeds the {gpu.memory_gib} GiB of one {gpu.name}.")
    if setup.offload and not any(plan.offloaded):
        log.info("parallel.offload has no effect: each backward closely follows its forward.")
    if setup.device == "cuda" and setup.precision != "fp32" and (odd := _unaligned_matrix(setup)):
        log.info(
            f"Matrix products will be slow: GPUs want multiples of 8, and {odd}. "
            f"Change {'model.lora.rank' if '.lora_' in odd else 'the widths or parallel.tp'}."
        )


def _unaligned_matrix(setup: Setup) -> str | None:
    for block in setup.architecture.specs.distinct_blocks.values():
        specs = block_parameters(setup.architecture, block)
        for rank in range(setup.tp):
            for stored in stored_tensors(specs, rank, setup.tp, 0, setup.ep):
                is_wide = len(stored.shape) == 2 and not stored.spec.path.endswith("gate.weight")
                lengths = stored.shape[:1] if stored.spec.role == "nf4" else stored.shape
                if is_wide and any(length % 8 for length in lengths):
                    return f"a rank's {stored.spec.path} is {stored.shape[0]} × {stored.shape[1]}"
    return None


def adopt_cluster(config: Config) -> Config:
    """Check the `cluster` keys. If any is set, the job is for GPUs, even on a machine with none."""
    cluster = config.cluster
    given = [key for key, value in asdict(cluster).items() if value is not None]
    if not given:
        return config
    if config.train.device == "cpu":
        raise UserError(
            f"cluster.{given[0]} has no effect with train.device=cpu\n"
            f"Remove one of the two, or set cluster.{given[0]}=null."
        )
    gpu = gpu_named(cluster.gpu or "")
    if cluster.gpu and not gpu:
        raise UserError(
            f"cluster.gpu={cluster.gpu[:50]} is not a GPU that the planner knows\n"
            f"Choose from {', '.join(sorted(each.name for each in GPUS))}. For another, remove it "
            "and set parallel.memory_limit_gib and the speeds that `pipeloom doctor` prints."
        )
    gpus, each = cluster.gpus, cluster.gpus_per_node
    if gpus and each and gpus > each and gpus % each:
        raise UserError(
            f"cluster.gpus={gpus} does not fill whole nodes of cluster.gpus_per_node={each}\n"
            f"Set cluster.gpus={gpus // each * each}, or change cluster.gpus_per_node."
        )
    if gpus and each and (nodes := config.launch.nnodes) > 1 and gpus != nodes * each:
        raise UserError(
            f"cluster.gpus={gpus} is not launch.nnodes={nodes} × cluster.gpus_per_node={each}\n"
            "Correct one of them."
        )
    device = "cuda" if config.train.device == "auto" else config.train.device
    return with_keys(config, {"train.device": device, "cluster.gpu": gpu and gpu.name})


def note_node_size(setup: Setup, outer: Placement | None) -> None:
    """Warn if a launcher's nodes have another size than the plan assumes."""
    if not outer or setup.device == "cpu" or setup.gpus_per_node or not _knows_local_size(outer):
        return
    if outer.local_size != (assumed := setup.node_size):
        log.info(
            f"The plan assumes {assumed} GPUs a node, and this node has {outer.local_size} ranks. "
            f"For its true links, set cluster.gpus_per_node={outer.local_size}."
        )


def _knows_local_size(outer: Placement) -> bool:
    return outer.launcher != "your launcher" or outer.local_size > 1


def known_gpu(config: Config) -> Gpu | None:
    """The cluster's GPU, or else this machine's, if parallel/gpus.py lists it."""
    return gpu_named(config.cluster.gpu) if config.cluster.gpu else own_gpu(config)


def own_gpu(config: Config) -> Gpu | None:
    has_one = config.train.device == "cuda" and machine.gpu_count()
    return gpu_reported_as(machine.gpu_name()) if has_one else None


def gpus_per_node(config: Config, ranks: int) -> int | None:
    """Ignores a launcher's local size: it may differ between nodes, whose plans must agree."""
    nodes = config.launch.nnodes
    return config.cluster.gpus_per_node or (ranks // nodes if nodes > 1 else None)


def check_cluster(config: Config, outer: Placement | None) -> None:
    """Check the `cluster` keys against this machine. The rank count has been checked already."""
    cluster, nodes = config.cluster, config.launch.nnodes
    if not (cluster.gpu or cluster.gpus or cluster.gpus_per_node):
        return
    if not (here := machine.gpu_count(config.train.device)):
        raise UserError(
            "the cluster keys describe GPUs, and this machine has none\n"
            "Run the job on the cluster. Here, use `pipeloom plan`, or remove those keys."
        )
    if cluster.gpu and (own := own_gpu(config)) != known_gpu(config):
        way_out = f"Set cluster.gpu={own.name}" if own else "Remove cluster.gpu"
        raise UserError(
            f"cluster.gpu is {cluster.gpu}, but this machine has {machine.gpu_name()}\n{way_out}, "
            "or run the job on the cluster that it was planned for."
        )
    ranks = config.parallel.ranks_per_copy * (config.parallel.dp or 1)
    local = local_ranks(config, outer)
    if outer and not _knows_local_size(outer):
        return
    wanted = min(cluster.gpus_per_node or (local if outer else here), ranks)
    if local > wanted and not outer and cluster.gpus:
        raise UserError(
            f"cluster.gpus={ranks} needs {counted(math.ceil(ranks / wanted), 'node')} of {wanted}, "
            f"but launch.nnodes is {nodes}\nStart the job on each node with launch.nnodes, "
            "launch.node_rank and launch.rendezvous, or through srun or torchrun."
        )
    if cluster.gpus_per_node and local != wanted:
        raise UserError(
            f"cluster.gpus_per_node is {cluster.gpus_per_node}, but the launch puts "
            f"{counted(local, 'rank')} on this node\nSet cluster.gpus_per_node={local}, or change "
            "the launch."
        )
