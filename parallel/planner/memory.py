"""A rank's peak tensor memory, found by walking through its program."""

from heapq import heappop, heappush
from typing import NamedTuple

from parallel.planner.costs import Pipeline
from parallel.schedule import Op, Program, Timeline


class Memory(NamedTuple):
    """Bytes by kind, at the moment when their sum is largest."""

    weights: int
    gradients: int
    optimizer: int  # Adam's moments and, in bf16, the fp32 master weights
    activations: int
    buffers: int  # transfers, FSDP's gathered weights, and the step's tokens

    @property
    def peak(self) -> int:
        return sum(self)


def peak_memory(pipeline: Pipeline, program: Program, timeline: Timeline, rank: int) -> Memory:
    changes = {stage: _changes(pipeline, stage) for stage in pipeline.rank_stages[rank]}
    size, receive = pipeline.boundary_bytes, Op.RECV
    activations = buffers = 0
    peak = (0, 0, 0)
    sending: list[tuple[float, int]] = []
    for action, (start, end) in zip(program.ranks[rank], timeline.spans[rank], strict=True):
        op, stage, _, peer, gradient = action
        if op is receive:
            buffers += size[stage - gradient]
        elif peer is not None:
            heappush(sending, (end, size[stage - gradient]))
        else:
            while sending and sending[0][0] <= start:
                buffers -= heappop(sending)[1]
            change = changes[stage][op]
            buffers -= change.consumed
            highest = activations + change.highest, buffers + change.gathered
            peak = max(peak, (sum(highest), *highest))
            activations += change.kept
            buffers += change.produced
    state = pipeline.states[rank]
    data = _step_data(pipeline, rank)
    return Memory(state.weights, state.gradients, state.optimizer, peak[1], peak[2] + data)


def overhead(pipeline: Pipeline, rank: int) -> int:
    """About what a rank needs besides the activations that it holds from pass to pass."""
    stages = pipeline.rank_stages[rank]
    passing = max(
        change.highest - max(change.kept, 0) + change.gathered
        for stage in stages
        for change in _changes(pipeline, stage).values()
    )
    transfers = 2 * max(pipeline.boundary_bytes)
    return sum(pipeline.states[rank][1:]) + passing + transfers + _step_data(pipeline, rank)


class _Change(NamedTuple):
    """What one compute does to a rank's memory."""

    kept: int  # activations, after it
    highest: int  # activations, at its fullest moment
    consumed: int = 0  # transfer buffers
    produced: int = 0
    gathered: int = 0


def _changes(pipeline: Pipeline, stage: int) -> dict[Op, _Change]:
    saved, deferred, forward, backward = pipeline.footprints[stage]
    before = pipeline.boundary_bytes[stage - 1] if stage else 0
    after = pipeline.boundary_bytes[stage]
    gathered = pipeline.model.weights.gathered(pipeline.layout, stage)
    # A split backward frees nothing on its way: it trades saved tensors for gradients.
    split = max(backward, deferred - saved + backward // 2)
    return {
        Op.FORWARD: _Change(saved, saved + forward, before, after, gathered[0]),
        Op.BACKWARD: _Change(-saved, backward, after, before, gathered[1]),
        Op.BACKWARD_INPUT: _Change(deferred - saved, split, after, before),
        Op.BACKWARD_WEIGHT: _Change(-deferred, 0),
    }


def _step_data(pipeline: Pipeline, rank: int) -> int:
    reads_tokens = pipeline.model.setup.mask_documents or pipeline.rank_blocks[rank].strip("t")
    return pipeline.model.activations.step_data(bool(reads_tokens))
