"""Checks the memory that the ranks really have, which a plan can only assume."""

import socket
from collections import Counter

import psutil

from parallel.device import platform_of
from support.log import log
from support.text import format_bytes
from training.job import machine
from training.learner import Learner

_USABLE_SHARE = 0.9  # of a node's memory; the rest is for what the ranks allocate later


def snapshot_fits(learner: Learner) -> bool:
    """Whether each node can hold its ranks' snapshots for a save. All ranks get one answer."""
    job, rank = learner.job, learner.rank
    stage = job.setup.grid.place(rank.number)["pp"]
    pieces = [piece for kind in learner.changing_tensors().values() for piece in kind]
    snapshot, held = sum(piece.tensor.nbytes for piece in pieces), _own_memory_bytes()
    if rank.device.type == "cpu":
        held = max(held, job.plan.memory[stage].peak)
    elif job.setup.offload:
        held += job.plan.offloaded[stage]
    ranks = rank.host.gather([socket.gethostname(), snapshot + held, machine.host_memory_bytes()])
    needed = Counter[str]()
    for node, size, _ in ranks:
        needed[node] += size
    for node, _, there in ranks:
        if needed[node] > _USABLE_SHARE * there:
            log.info(
                f"Training waits for each save: to save in the background, {node} would need "
                f"{format_bytes(needed[node])} of its {format_bytes(there)} of host memory."
            )
            return False
    return True


def _own_memory_bytes() -> int:
    """Without the libraries and data files that the process maps, which all ranks share."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def check_device_memory(learner: Learner) -> None:
    """Say so if a GPU has less room than the plan needs, as when another program uses it."""
    job, rank = learner.job, learner.rank
    if job.setup.ranks_per_gpu > 1:
        return
    peak = job.plan.memory[job.setup.grid.place(rank.number)["pp"]].peak
    usable = platform_of(rank.device.type).usable_memory_bytes(rank.device)
    ranks = enumerate(rank.host.gather([usable, peak]))
    if short := [(has, number, needs) for number, (has, needs) in ranks if has and has < needs]:
        has, number, needs = min(short)
        log.info(
            f"Rank {number} can use {format_bytes(has)} of its GPU, and the plan needs "
            f"{format_bytes(needs)}. If it runs out, free the GPU of other programs, or set "
            f"parallel.memory_limit_gib={has * 10 // machine.GIB / 10:g}."
        )
