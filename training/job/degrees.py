"""Chooses the number of ranks and where they run, and refuses splits that cannot work."""

import math
import os
import shutil
import sysconfig
from importlib.metadata import version
from pathlib import Path

from packaging.version import Version

from conf.schema import MOST_RANKS, Config
from conf.values import with_keys
from model.assembled import Model
from model.blocks.part import divisors
from parallel.fsdp_units import choose_units
from parallel.setup import Method, Setup, Speeds, check_degrees
from support.errors import UserError
from support.log import log
from training.job import machine
from training.job.devices import (
    check_devices,
    choose_precision,
    gpus_needed,
    gpus_per_node,
    known_gpu,
    limit_is_assumed,
    visible_gpus,
)
from training.job.placement import Placement, check_not_elastic, parse_address, product_of_degrees


def check_world_size(config: Config) -> None:
    parallel = config.parallel
    if parallel.ranks_per_copy * (parallel.dp or 1) > MOST_RANKS:
        raise UserError(
            f"{product_of_degrees(parallel)} is over the limit of {MOST_RANKS:,} ranks\n"
            "Lower one of them."
        )


def choose_ranks(config: Config, outer: Placement | None) -> Config:
    """Fill in parallel.dp, parallel.shard, train.device and train.precision."""
    parallel, train, nodes = config.parallel, config.train, config.launch.nnodes
    gpus = visible_gpus(train.device)
    if outer:
        check_rank_count(config, outer.world_size)
        dp = _launchers_dp(config, outer)
    elif config.cluster.gpus:
        dp = _clusters_dp(config, config.cluster.gpus)
    else:
        dp = parallel.dp or _choose_dp(config, config.cluster.gpus_per_node or gpus)
    world = parallel.ranks_per_copy * dp
    if world % nodes:
        raise UserError(
            f"launch.nnodes={nodes} does not divide the {world} ranks (pp × dp × cp × tp)\n"
            "Change parallel.dp or the number of nodes."
        )
    device = train.device
    if device == "auto":
        needed = 1 if parallel.share_gpus else gpus_needed(world // nodes, outer)
        device = "cuda" if gpus >= needed else "cpu"
        if 0 < gpus < needed:
            # A divisor of pp also divides the layout's stages.
            fitting = [pp for pp in divisors(parallel.pp) if needed * pp <= gpus * parallel.pp]
            example = f", as with parallel.pp={fitting[-1]}" if fitting else ""
            log.info(
                f"Running on the CPU: {needed} ranks need a GPU each, and this machine has {gpus}. "
                f"To use the GPUs, make pp × dp × cp × tp at most {gpus * nodes}{example}, or let "
                "the ranks share them with parallel.share_gpus=true."
            )
    chosen = {
        "parallel.dp": dp,
        "parallel.shard": parallel.shard or ("optimizer" if dp * parallel.cp > 1 else "none"),
        "train.device": device,
        "train.precision": choose_precision(train.precision, device),
        "train.compile": choose_compile(train.compile, device),
    }
    return with_keys(config, chosen)


def choose_compile(asked: str, device: str) -> str:
    if asked != "auto":
        return asked
    # A plan for GPUs that this machine lacks assumes that their host has a compiler.
    if device == "cuda" and visible_gpus(device) and (missing := _missing_to_compile(device)):
        log.info(f"Running uncompiled, which is slower: this machine lacks {missing}.")
        return "false"
    return "true" if device == "cuda" else "false"


def _missing_to_compile(device: str) -> str | None:
    """Triton builds its launchers from C, and Inductor builds a CPU's kernels from C++."""
    variable, *usual = ("CXX", "g++", "clang++") if device == "cpu" else ("CC", "gcc", "clang")
    if device == "cuda" and not machine.has_triton():
        return "the package triton"
    if not any(map(shutil.which, os.environ.get(variable, "").split()[:1] or usual)):
        return f"a compiler ({', '.join(usual)} or ${variable})"
    headers = Path(sysconfig.get_path("include"), "Python.h")
    return None if headers.exists() else "Python's headers (Python.h, in python3-dev)"


def _choose_dp(config: Config, gpus: int) -> int:
    """The largest dp that the GPUs hold and the batch allows."""
    train, nodes = config.train, config.launch.nnodes
    per_copy = config.parallel.ranks_per_copy
    fewest = nodes // math.gcd(nodes, per_copy)  # the least dp that fills all nodes equally
    ep, each = config.parallel.ep, config.parallel.cp * config.parallel.tp
    fewest = math.lcm(fewest, ep // math.gcd(ep, each))  # and gives each stage whole ep groups
    fitting = range(fewest, gpus * nodes // per_copy + 1, fewest)
    microbatches = train.global_batch_size // train.micro_batch_size
    dp = max((dp for dp in fitting if microbatches % dp == 0), default=fewest)
    if fitting and dp < fitting[-1]:
        log.info(
            f"Using {dp * per_copy} of {gpus * nodes} GPUs. For parallel.dp={fitting[-1]}, make "
            f"train.global_batch_size a multiple of {fitting[-1] * train.micro_batch_size}."
        )
    return dp


def check_launch(config: Config, setup: Setup, outer: Placement | None) -> None:
    """The checks that matter only when ranks start. A plan can be made for any cluster."""
    launch = config.launch
    check_devices(config, setup, outer)
    if setup.compile and (missing := _missing_to_compile(setup.device)):
        raise UserError(
            f"train.compile=true needs {missing}\nInstall that, or set train.compile=auto."
        )
    is_old = Version(version("torch")) < Version("2.12.dev0")
    if is_old and setup.architecture.quantize and setup.shard == "full":
        raise UserError(
            "before torch 2.12, FSDP cannot hold the integers of model.quantize\n"
            "Upgrade torch, or set parallel.shard=none."
        )
    if outer:
        return
    check_not_elastic(launch)
    if launch.node_rank >= launch.nnodes:
        raise UserError(
            f"launch.node_rank={launch.node_rank} is not below launch.nnodes={launch.nnodes}\n"
            "Number the nodes from 0."
        )
    if launch.nnodes > 1 or launch.rendezvous:
        parse_address(launch.rendezvous or "")


def build_setup(
    config: Config, architecture: Model, method: Method, ranks_per_gpu: float = 1
) -> Setup:
    parallel, train = config.parallel, config.train
    assert parallel.dp is not None
    together = train.micro_batch_size * parallel.dp
    if train.global_batch_size % together:
        raise UserError(
            f"train.global_batch_size={train.global_batch_size} is not a multiple of "
            f"train.micro_batch_size={train.micro_batch_size} × parallel.dp={parallel.dp}\n"
            f"Set it to {math.ceil(train.global_batch_size / together) * together}, "
            "or change the other two."
        )
    if parallel.shard != "full" and (parallel.fsdp.modules or parallel.fsdp.min_params):
        raise UserError(
            f"parallel.fsdp has no effect with parallel.shard={parallel.shard}\n"
            "Set parallel.shard=full, or remove it."
        )
    setup = setup_of(config, architecture, method, ranks_per_gpu)
    check_degrees(setup)
    return setup


def setup_of(config: Config, architecture: Model, method: Method, ranks_per_gpu: float) -> Setup:
    """The config's `Setup`, without the checks of `build_setup`."""
    parallel, train, gpu = config.parallel, config.train, known_gpu(config)
    assert parallel.dp is not None and parallel.shard is not None
    fully_sharded, keys = parallel.shard == "full", vars(parallel) | vars(config.cluster)
    return Setup(
        architecture,
        train.seq_len,
        train.micro_batch_size,
        microbatches=train.global_batch_size // (train.micro_batch_size * parallel.dp),
        pp=parallel.pp,
        dp=parallel.dp,
        tp=parallel.tp,
        sequence_parallel=parallel.sequence_parallel,
        tp_chunks=parallel.tp_chunks,
        overlap_p2p=parallel.overlap_p2p,
        shard=parallel.shard,
        fsdp_units=choose_units(architecture, parallel.fsdp) if fully_sharded else frozenset(),
        recompute=parallel.recompute,
        offload=parallel.offload,
        mask_documents=config.data.mask_documents,
        compile=train.compile == "true",
        deterministic=train.deterministic,
        device=train.device,
        precision=train.precision,
        ranks_per_gpu=ranks_per_gpu,
        ep=parallel.ep,
        ep_imbalance=parallel.ep_imbalance,
        cp=parallel.cp,
        gpu=gpu.name if gpu else None,
        links_unknown=train.device == "cuda" and not (gpu or limit_is_assumed(config)),
        gpus_per_node=gpus_per_node(config, parallel.ranks_per_copy * parallel.dp),
        scored_share=parallel.scored_share or 1.0,
        speeds=Speeds(*(keys[name] for name in Speeds._fields)),
        objective=method.objective,
        optimizer=method.optimizer,
    )


def check_rank_count(config: Config, ranks: int) -> None:
    """Check that `cluster.gpus`, if set, equals the number of ranks that are started."""
    if config.cluster.gpus not in (None, ranks):
        raise UserError(
            f"cluster.gpus is {config.cluster.gpus}, but the launch has {ranks} rank(s)\n"
            f"Set cluster.gpus={ranks}, or start that many."
        )


def _clusters_dp(config: Config, gpus: int) -> int:
    parallel = config.parallel
    dp, left_over = divmod(gpus, parallel.ranks_per_copy)
    if left_over or parallel.dp not in (None, dp):
        filling = "" if left_over else f"Set parallel.dp={dp} to fill them. "
        raise UserError(
            f"cluster.gpus={gpus} is not {product_of_degrees(parallel)}\n"
            f"{filling}parallel=auto chooses the degrees that you do not type."
        )
    return dp


def _launchers_dp(config: Config, outer: Placement) -> int:
    parallel, launch = config.parallel, config.launch
    per_copy = parallel.ranks_per_copy
    if outer.world_size % per_copy or parallel.dp not in (None, outer.world_size // per_copy):
        wanted = per_copy * parallel.dp if parallel.dp else f"a multiple of {per_copy}"
        raise UserError(
            f"{outer.launcher} started {outer.world_size} rank(s), but "
            f"{product_of_degrees(parallel)} needs {wanted}\n"
            "Start that many, or change these keys."
        )
    own = {
        "nnodes": launch.nnodes > 1,
        "node_rank": launch.node_rank,
        "max_restarts": launch.max_restarts,
    }
    if key := next(filter(own.get, own), None):
        raise UserError(
            f"launch.{key} has no effect, because {outer.launcher} starts the ranks\n"
            f"Remove it, and use {outer.launcher}'s own option."
        )
    return outer.world_size // per_copy
