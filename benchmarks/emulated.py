"""The real executors of Pipeloom, torch and megatron-core, on stages that only sleep."""

import gc
import time
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from benchmarks.peers import megatron_core, torch_pipelining
from model.assembled import Model
from model.layout import even_layout
from model.ops.weight_gradients import WeightGradients
from parallel.activity import ActivityLog
from parallel.device import claim_device
from parallel.executor import Executor
from parallel.grid import Grid
from parallel.mesh import Mesh
from parallel.p2p import Links
from parallel.planner.times import Passes
from parallel.schedule import Program
from parallel.setup import Setup
from support.megatron import import_megatron

WIDTH = 8
_MEGATRON_SCHEDULES = import_megatron("pipeline_parallel")


class Emulation(NamedTuple):
    program: Program  # the peers read only its stages' ranks and its number of micro-batches
    schedule: str
    passes: list[Passes]  # each stage's seconds
    tokens: int


class _Passing(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, on_backward):
        ctx.on_backward = on_backward
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        ctx.on_backward()
        return grad, None


class SleepingStage(nn.Module):
    """The weight is on a branch of the graph, so that torch too can split the backward pass."""

    def __init__(self, passes, first, weight_gradients, device):
        super().__init__()
        self.passes, self.weight_gradients, self.slept = passes, weight_gradients, 0.0
        self._late = 0.0
        self.weight = nn.Parameter(torch.ones(1, device=device))
        self.weight.grad = torch.zeros_like(self.weight)
        # Without it, no gradient would flow through the first stage.
        self.embedding = nn.Parameter(torch.ones(1, device=device)) if first else None

    def forward(self, x):
        start = time.perf_counter()
        x = x if self.embedding is None else x + self.embedding
        x = _Passing.apply(x, lambda: self._sleep(self.passes.backward_input))
        x = x + _Passing.apply(self.weight, self._backward_weight)
        self._sleep(self.passes.forward, start)
        return x

    def _backward_weight(self):
        self.weight_gradients.add(self.weight, lambda _: self._sleep(self.passes.backward_weight))

    def _sleep(self, seconds, start=None):
        """A sleep ends a little late, so the next one is that much shorter."""
        self.slept += seconds
        end = (start or time.perf_counter()) + seconds - self._late
        if (left := end - time.perf_counter()) > 0:
            time.sleep(left)
        self._late = time.perf_counter() - end if left > 0 else 0.0


class _Contender:
    def __init__(self, device, emulation):
        program = self.program = emulation.program
        self.pp, self.last = len(program.ranks), len(program.stage_ranks) - 1
        self.weight_gradients = WeightGradients()
        self.stages = {
            index: SleepingStage(emulation.passes[index], not index, self.weight_gradients, device)
            for index in program.stages_of(dist.get_rank())
        }
        self.batch = torch.ones(program.microbatches, emulation.tokens, WIDTH, device=device)
        gc.freeze()  # a collection of all that was imported would stall a forked rank for seconds

    def step(self):
        for stage in self.stages.values():
            stage.slept = 0.0
        self.run()
        return ()


def slept(contender):
    """A rank's seconds of emulated compute in the last step."""
    return sum(stage.slept for stage in contender.stages.values())


class Pipeloom(_Contender):
    def __init__(self, device, emulation):
        super().__init__(device, emulation)
        claim_device(device.type, device.index or 0, self.pp, deterministic=False)
        count = self.last + 1
        shape = Model(count, WIDTH, 1, 1, WIDTH, WIDTH, WIDTH)
        setup = Setup(shape, emulation.tokens, 1, self.program.microbatches, pp=self.pp)
        links = Links(Mesh(Grid({"pp": self.pp}), device), self.program.stage_ranks)
        layout, self.activity = even_layout(count, 0, count), ActivityLog(device)
        stages = {index: self._as_stage(index) for index in self.stages}
        self.executor = Executor(
            setup, layout, stages, self.weight_gradients, links, self.activity, device
        )

    def _as_stage(self, index):
        def forward(batch, *hiddens):
            output = self.stages[index](hiddens[0] if hiddens else batch)
            return (output.detach().sum(), output[0, :0]) if index == self.last else (output,)

        return forward

    def run(self):
        self.activity.restart("compute", "a step")
        self.executor.run(self.program, self.batch)


class Torch(_Contender):
    def __init__(self, device, emulation):
        super().__init__(device, emulation)
        shape = self.last + 1, self.program.microbatches
        self.pipeline = torch_pipelining.make_pipeline(
            emulation.schedule, self.stages, *shape, lambda output, _: _loss(output), device
        )

    def run(self):
        self.pipeline(self.batch, self.batch)


class Megatron(_Contender):
    def __init__(self, device, emulation):
        super().__init__(device, emulation)
        virtual = len(self.stages) if len(self.stages) > 1 else None
        megatron_core.join(device, self.pp, virtual)
        config = import_megatron("transformer.transformer_config").TransformerConfig(
            num_layers=self.last + 1,
            hidden_size=WIDTH,
            num_attention_heads=1,
            overlap_p2p_comm_warmup_flush=bool(virtual),
            **megatron_core.pipeline_settings(self.pp, virtual),
        )
        self.chunks = [
            _Chunk(stage, config, number if virtual else None)
            for number, stage in enumerate(self.stages.values())
        ]
        self.schedule = _MEGATRON_SCHEDULES.get_forward_backward_func()

    def run(self):
        self.schedule(
            forward_step_func=lambda _, chunk: (chunk(self.batch[0]), lambda x: (_loss(x), None)),
            data_iterator=[None] * len(self.chunks),
            model=self.chunks,
            num_microbatches=self.program.microbatches,
            seq_length=self.batch.shape[1],
            micro_batch_size=1,
        )


class _Chunk(nn.Module):
    """What megatron-core's schedules ask of a model."""

    def __init__(self, stage, config, virtual):
        super().__init__()
        self.stage, self.config, self.vp_stage = stage, config, virtual
        self.model_type = import_megatron("enums").ModelType.encoder_or_decoder

    def set_input_tensor(self, tensors):
        (self.received,) = tensors

    def forward(self, batch):
        return self.stage(batch[:, None] if self.received is None else self.received)


def _loss(output):
    return output.square().sum()  # a plain sum's gradient is not contiguous
