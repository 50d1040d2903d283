"""`parallel=auto`: from a config to the planner's search, and from its answer back to keys."""

import math
from collections.abc import Sequence
from dataclasses import asdict, replace
from typing import Any

from conf.schema import Config, SetBy
from conf.values import flatten, with_keys
from model.assembled import Model
from parallel.cores import core_count
from parallel.fsdp_units import choose_units
from parallel.planner import Plan
from parallel.planner.advice import explain_closest
from parallel.planner.auto import SETTINGS, Entry, Space, search_everything
from parallel.planner.auto.space import DEGREES
from parallel.planner.plan import LayoutChoice
from parallel.schedule import Schedule
from parallel.setup import Method, Setup
from support.errors import UserError
from support.log import log
from support.progress import progress
from support.text import counted
from training.job.degrees import check_rank_count, choose_compile, setup_of
from training.job.devices import (
    choose_precision,
    gpus_per_node,
    memory_limit_bytes,
    ranks_per_gpu,
    visible_gpus,
)
from training.job.placement import Placement, pods_ranks

_FACTORS = ("pp", "dp", "cp", "tp")  # their product is the number of ranks


def search_key(name: str) -> str:
    """The config key for an item of `parallel.search`."""
    return f"{'train' if name == 'micro_batch_size' else 'parallel'}.{name}"


def searched(config: Config) -> list[str]:
    """What the search chooses. The user's files fix a setting, unless they ask for the search."""
    values, is_own = flatten(asdict(config)), config.source("parallel.search") >= SetBy.FILE

    def is_fixed(key: str) -> bool:
        in_file = config.source(key) == SetBy.FILE and values[key] not in (None, "auto")
        return key in config.typed or (in_file and not is_own)

    return [name for name in config.parallel.search if not is_fixed(search_key(name))]


def layout_word(config: Config) -> str:
    """parallel.layout, as it is compared with the words `even` and `auto`."""
    return str(config.parallel.layout).strip("'\" \r\n").lower()


def chosen_keys(setup: Setup, plan: Plan) -> dict[str, Any]:
    """All that a search can choose, with the values of this plan."""
    keys = {search_key(name): getattr(setup, name) for name in SETTINGS}
    return keys | {"parallel.schedule": plan.schedule, "parallel.layout": str(plan.layout)}


def search_job(
    config: Config,
    architecture: Model,
    method: Method,
    layout: LayoutChoice,
    outer: Placement | None,
    known: Sequence[Schedule],
) -> tuple[Config, list[Entry]]:
    """The config with the winner's settings, and the winner with its runners-up."""
    parallel, free = config.parallel, set(searched(config))
    free |= {name for name in ("dp", "shard") if getattr(parallel, name) is None}
    if kept := [n for n in parallel.search if n not in free and search_key(n) not in config.typed]:
        log.info(f"parallel=auto keeps what your config files set: {', '.join(kept)}.")
    if parallel.fsdp.modules or parallel.fsdp.min_params:
        config = with_keys(config, {"parallel.shard": "full"} if "shard" in free else {})
        free.discard("shard")
    device = config.train.device
    device = ("cuda" if visible_gpus(device) else "cpu") if device == "auto" else device
    keys: dict[str, Any] = {"train.device": device, "parallel.search": []}
    keys |= {"parallel.virtual_stages": None} if "virtual_stages" in free else {}
    keys["train.precision"] = choose_precision(config.train.precision, device)
    keys["train.compile"] = choose_compile(config.train.compile, device)
    config = with_keys(config, keys)

    counts = _rank_counts(config, free, outer)
    refusals: list[UserError] = []
    for ranks in counts:
        space = _space(config, architecture, method, free, ranks, outer)
        space = replace(space, layout="auto" if "layout" in free else layout, known=known)
        with progress("searching for the fastest way to split the job"):
            if entries := search_everything(space):
                break
        refusals += space.refusals
    else:
        raise _no_split(config, free, counts[0], refusals)
    setup, plan = entries[0]
    if plan.memory_limit is not None and plan.peak_bytes > plan.memory_limit:
        entries[0] = Entry(setup, replace(plan, overflow=explain_closest(setup, plan)))
    if ranks < counts[0]:
        log.info(
            f"Using {ranks} of {counts[0]} ranks: the model and the batch cannot be split more."
        )
    return with_keys(config, chosen_keys(setup, plan)), entries


def _rank_counts(config: Config, free: set[str], outer: Placement | None) -> list[int]:
    """The rank counts to try in turn. A cluster or launcher fixes one; a machine may use fewer."""
    fixed = math.prod(getattr(config.parallel, name) for name in _FACTORS if name not in free)
    if stated := (outer and outer.world_size) or config.cluster.gpus or pods_ranks(config):
        check_rank_count(config, stated)
        return [stated]
    if not free.intersection(_FACTORS):
        return [fixed]
    nodes, device = config.launch.nnodes, config.train.device
    each = core_count() if device == "cpu" else visible_gpus(device)
    if not (each := config.cluster.gpus_per_node or each):
        raise UserError(
            "parallel=auto needs to know how many GPUs there are, and this machine has none\n"
            "Set cluster.gpus, and cluster.gpu to their kind."
        )
    step = math.lcm(fixed, nodes)
    return list(range(each * nodes // step * step, 0, -step)) or [step]


def _space(
    config: Config,
    architecture: Model,
    method: Method,
    free: set[str],
    ranks: int,
    outer: Placement | None,
) -> Space:
    parallel = config.parallel
    open_keys = {"parallel.dp": parallel.dp or 1, "parallel.shard": parallel.shard or "none"}
    # Only the number of ranks decides how they share a machine.
    filling = dict.fromkeys(map(search_key, _FACTORS), 1) | {"parallel.dp": ranks}
    filled = with_keys(config, filling)
    base = replace(
        setup_of(with_keys(config, open_keys), architecture, method, ranks_per_gpu(filled, outer)),
        fsdp_units=choose_units(architecture, parallel.fsdp),
        gpus_per_node=gpus_per_node(config, ranks),
    )
    return Space(
        base,
        frozenset(free),
        ranks,
        config.train.global_batch_size,
        lambda setup: memory_limit_bytes(filled, setup, outer),
        schedule="auto" if "schedule" in free else parallel.schedule,
        virtual_stages=parallel.virtual_stages,
    )


def _no_split(config: Config, free: set[str], ranks: int, refusals: list[UserError]) -> UserError:
    start = f"parallel=auto finds no way to use {counted(ranks, 'rank')}"
    if refusals:
        return UserError(f"{start}; for one, {refusals[0]}")
    values, batch = flatten(asdict(config)), config.train.global_batch_size
    keys = [
        search_key(name)
        for name in (*DEGREES, "micro_batch_size", "layout", "virtual_stages")
        if name not in free
    ]
    fixed = " ".join(
        f"{key}={values[key]}" for key in keys if values[key] not in (None, "auto", "even")
    )
    ways = [f"leave some of {fixed} to the search"] if fixed else []
    if batch % ranks:
        ways.append(f"set train.global_batch_size to a multiple of {ranks}")
    return UserError(
        f"{start}: they must be pp × dp × cp × tp, where dp × train.micro_batch_size divides "
        f"train.global_batch_size={batch}, cp × tp divides the heads, and "
        "each of the pp ranks gets a block\n"
        f"{', or '.join(['Change the number of ranks', *ways])}."
    )
