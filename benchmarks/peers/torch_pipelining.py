"""torch.distributed.pipelining."""

import ctypes
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch.distributed as dist
from torch.distributed.pipelining import PipelineStage
from torch.distributed.pipelining.schedules import PipelineScheduleSingle, get_schedule_class
from torch.nn import functional as F

from benchmarks.peers.llama import LlamaStage
from benchmarks.peers.loop import Loop
from model.layout import parse_layout
from parallel.schedule import Action, Op, Schedule
from parallel.schedule.orders import folded_ranks, looped_ranks, one_f_one_b
from support.errors import UserError

V_SHAPED = ("ZBVZeroBubble", "DualPipeV")
_OPS = {"F": Op.FORWARD, "B": Op.BACKWARD, "I": Op.BACKWARD_INPUT, "W": Op.BACKWARD_WEIGHT}


class Choice(NamedTuple):
    schedule: str  # torch's name for it
    layout: str
    tuned: bool = False  # fused QKV and gate-up matrices, and malloc that keeps freed memory

    def __str__(self):
        return f"{self.schedule}:{self.layout}"

    def check(self, setup):
        try:
            get_schedule_class(self.schedule)
            parse_layout(self.layout, setup.pp, setup.architecture.num_layers, 0)
        except (UserError, ValueError) as error:
            raise UserError(
                f"torch cannot run {self}: {str(error).splitlines()[0]}\n"
                "Give --best and --tuned for this workload, or find them with --search."
            ) from error


def stage_ranks(schedule, stages, pp):
    return (folded_ranks if schedule in V_SHAPED else looped_ranks)(stages, pp)


def as_schedules():
    """torch's orders of passes, in the form that Pipeloom's planner can search splits for.

    GPipe and LoopedBFS have the bubbles of the two 1F1B schedules, and need more memory.
    """
    schedules = {"1F1B": Schedule("1F1B", one_f_one_b, virtual_stages=1)}
    for name in ("Interleaved1F1B", "InterleavedZeroBubble", *V_SHAPED):
        schedules[name] = Schedule(
            name,
            partial(_orders, name),
            partial(stage_ranks, name),
            splits_backward=name != "Interleaved1F1B",
            virtual_stages=2 if name in V_SHAPED else None,
        )
    return schedules


def _orders(name, num_stages, pp, microbatches):
    alike = {"num_stages": num_stages, "group_size": pp, "group_rank": 0, "submod": None}
    stages = [
        SimpleNamespace(stage_index=index, **alike)
        for index, rank in enumerate(stage_ranks(name, num_stages, pp))
        if rank == 0
    ]
    by_rank = get_schedule_class(name)(stages, microbatches).pipeline_order
    return [
        [
            Action(_OPS[each.computation_type.value], each.stage_index, each.microbatch_index)
            for action in filter(None, by_rank[rank])
            for each in action.sub_actions or [action]
            if each.computation_type.value in _OPS
        ]
        for rank in range(pp)
    ]


def build(device, workload, choice):
    setup = workload.setup
    if choice.tuned and device.type == "cpu":
        tune_malloc()
    layout = parse_layout(choice.layout, setup.pp, setup.architecture.num_layers, 0)
    ranks = stage_ranks(choice.schedule, len(layout.stages), setup.pp)
    modules = {}
    for index, blocks in enumerate(layout.blocks):
        if ranks[index] == dist.get_rank():
            modules[index] = LlamaStage(setup, blocks, fused=choice.tuned).to(device)
            modules[index].load(workload.tensors())
    pipeline = make_pipeline(
        choice.schedule, modules, len(ranks), setup.microbatches, _cross_entropy, device
    )
    return Loop(workload, device, modules.values(), pipeline)


def make_pipeline(name, modules, num_stages, microbatches, loss_fn, device):
    """A function that runs a whole batch through this rank's {stage index: module}."""
    stages = [PipelineStage(module, n, num_stages, device) for n, module in modules.items()]
    kind = get_schedule_class(name)
    single = issubclass(kind, PipelineScheduleSingle)
    schedule = kind(stages[0] if single else stages, microbatches, loss_fn=loss_fn)

    def pipeline(inputs, targets):
        losses = []
        first = [inputs] if 0 in modules else []
        last = {"target": targets, "losses": losses} if num_stages - 1 in modules else {}
        schedule.step(*first, **last, return_outputs=False)
        return losses

    return pipeline


def tune_malloc():
    """The same thresholds as Pipeloom's."""
    mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
    mallopt(trim_threshold, 1 << 30)
    mallopt(mmap_threshold, 32 << 20)


def _cross_entropy(logits, targets):
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
