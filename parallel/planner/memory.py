"""A rank's peak tensor memory, found by walking through its program."""

from collections.abc import Iterator
from heapq import heappop, heappush
from itertools import accumulate
from typing import NamedTuple

from parallel.planner.costs import Pipeline
from parallel.schedule import Action, Op, Program, Timeline
from parallel.schedule.offloading import offload_moves
from parallel.schedule.program import SEND_PASSES

_CUBLAS_WORKSPACE = 32 << 20  # an H100's


class Memory(NamedTuple):
    """Bytes by kind, at the moment when their sum is largest."""

    weights: int
    gradients: int
    optimizer: int  # its state and, in bf16, the fp32 master weights
    activations: int
    buffers: int  # transfers, FSDP's gathered weights, fp8's casts, the step's tokens, workspaces

    @property
    def peak(self) -> int:
        return sum(self)


def peak_memory(pipeline: Pipeline, program: Program, timeline: Timeline, rank: int) -> Memory:
    changes = {stage: _changes(pipeline, stage) for stage in pipeline.rank_stages[rank]}
    size, receive = pipeline.boundary_bytes, Op.RECV
    activations = buffers = 0
    # A teacher runs before any activation is saved, and the optimizer after all are freed.
    teaching = pipeline.teaching[rank].scratch
    updating = pipeline.model.transforming(pipeline.held[rank])[1]
    peak = max((teaching, teaching, 0), (updating, 0, updating))  # the sum, activations, buffers
    state, setup = pipeline.states[rank], pipeline.model.setup
    # A sent tensor is freed when its send ends, or on a GPU after a number of passes.
    by_passes, passes = setup.device != "cpu" and setup.overlap_p2p, 0
    sending: list[tuple[float, int]] = []
    moved = {action: on_device for action, on_device, _ in _offloading(pipeline, program, rank)}
    pairs = program.pairs(rank)
    partners = pairs | {forward: backward for backward, forward in pairs.items()}
    for action, (start, end) in zip(program.ranks[rank], timeline.spans[rank], strict=True):
        op, stage, _, peer, gradient = action
        if op is receive:
            buffers += size[stage - gradient]
        elif peer is not None:
            heappush(sending, (passes + SEND_PASSES if by_passes else end, size[stage - gradient]))
        else:
            partner = partners.get(action)
            if not partner or action in pairs:  # a pair counts as one pass
                while sending and sending[0][0] <= (passes if by_passes else start):
                    buffers -= heappop(sending)[1]
                passes += 1
            change = changes[stage][op]
            buffers -= change.consumed
            activations += moved.get(action, 0)
            beside = _paused(pipeline, partner.stage) if partner else 0
            highest = activations + change.highest + beside, buffers + change.gathered
            peak = max(peak, (sum(highest), *highest))
            activations += change.kept
            buffers += change.produced
    if setup.device == "cpu" and setup.shard == "optimizer" and setup.degrees["dp_cp"] > 1:
        peak = max(peak, (state.gradients, 0, state.gradients))  # gloo scatters from a copy
    data = _step_data(pipeline, rank)
    return Memory(state.weights, state.gradients, state.optimizer, peak[1], peak[2] + data)


def host_peak(pipeline: Pipeline, program: Program, rank: int) -> int:
    """The most that a rank has offloaded at one time."""
    changes = (on_host for *_, on_host in _offloading(pipeline, program, rank))
    return max(accumulate(changes), default=0)


def _offloading(
    pipeline: Pipeline, program: Program, rank: int
) -> Iterator[tuple[Action, int, int]]:
    """For each pass: the bytes that offload adds to the device as it starts, and to the host."""
    if not pipeline.model.setup.offload:
        return
    footprints, fetched = pipeline.footprints, 0
    for action, moves in offload_moves(program.ranks[rank]).items():
        released = sum(footprints[stage].offloadable for stage, _ in moves.release)
        # A host buffer is free once its copy back has ended, so only in the pass after the fetch.
        on_host = moves.offload * pipeline.host_bytes[action.stage] - fetched
        fetched = pipeline.host_bytes[moves.fetch[0]] if moves.fetch else 0
        returning = footprints[moves.fetch[0]].offloadable if moves.fetch else 0
        yield action, returning - released, on_host


def overhead(pipeline: Pipeline, rank: int) -> int:
    """About what a rank needs besides the activations that it holds from pass to pass."""
    stages = pipeline.rank_stages[rank]
    passing = max(
        change.highest - max(change.kept, 0) + change.gathered
        for stage in stages
        for change in _changes(pipeline, stage).values()
    )
    passing += max(_paused(pipeline, stage) for stage in stages) * pipeline.schedule.pairs_passes
    transfers = 2 * max(pipeline.boundary_bytes)
    travelling = 2 * max(pipeline.footprints[stage].offloadable for stage in stages)
    fixed = pipeline.states[rank].bytes + _step_data(pipeline, rank)
    return fixed + passing + transfers + travelling


class _Change(NamedTuple):
    """How one pass changes a rank's memory."""

    kept: int  # the change in activations when the pass has ended
    highest: int  # the most that activations grow during the pass
    consumed: int = 0  # these two: transfer buffers
    produced: int = 0
    gathered: int = 0  # by FSDP


def _changes(pipeline: Pipeline, stage: int) -> dict[Op, _Change]:
    saved, deferred, forward, backward, split, _ = pipeline.footprints[stage]
    before = pipeline.boundary_bytes[stage - 1] if stage else 0
    back = before * (stage > pipeline.frozen_stages)
    after = pipeline.boundary_bytes[stage]
    gathered = _gathered(pipeline, stage)
    split = max(split, deferred - saved)
    return {
        Op.FORWARD: _Change(saved, saved + forward, before, after, gathered[0]),
        Op.BACKWARD: _Change(-saved, backward, after, back, gathered[1]),
        Op.BACKWARD_INPUT: _Change(deferred - saved, split, after, back),
        Op.BACKWARD_WEIGHT: _Change(-deferred, 0),
    }


def _paused(pipeline: Pipeline, stage: int) -> int:
    """The bytes that a paired pass holds while it is paused in a layer's all-to-all.

    Its buffers in flight about equal what the layer has yet to save. The layers before it that
    have no all-to-all ran since the last pause, so they count too.
    """
    most = held = 0
    for block in pipeline.blocks[stage]:
        held += block.footprint.saved
        if block.spent.ep or block.spent.cp:
            most, held = max(most, held), 0
    return most


def _gathered(pipeline: Pipeline, stage: int) -> tuple[int, int]:
    """What FSDP adds to the fullest moment of a stage's forward, and of its backward."""
    model, footprints = pipeline.model, [block.footprint for block in pipeline.blocks[stage]]
    if model.setup.shard != "full" or not footprints:
        return 0, 0
    size, hidden = model.work.element, model.hidden
    sizes = map(model.sizes.fsdp_units, pipeline.layout.blocks[stage])
    units, expert_units, rests = zip(*sizes, strict=True)
    each = zip(footprints, units, expert_units, [0, *units[:-1]], [*units[1:], 0], strict=True)
    scattering = 8 if model.setup.device == "cpu" else 4  # gloo makes one more copy
    forward = backward = later = 0  # `later` is what the blocks after this one save
    for block, unit, experts, coming, done in reversed([*each]):
        # Forward keeps the buffer that a unit was gathered in, besides the unit itself.
        forward = max(forward, block.forward_scratch + 2 * size * (unit + experts) - later)
        # Backward prefetches the next unit's weights and reduce-scatters the last one's gradients.
        # Midway, few of this unit's gradients exist; at the end, all exist and are copied too.
        around = size * coming + 4 * done
        middle = block.backward_scratch + around + (size + 1) * (unit + experts) - later
        # Experts are a unit inside the block's, and end while it still has its activations.
        inner_end = around + size * unit + (4 + scattering) * experts - later if experts else 0
        later += block.saved + hidden
        end = around + (size + scattering) * unit - later
        backward = max(backward, middle, inner_end, end)
    whole, rest = pipeline.footprints[stage], sum(rests)
    return (
        max(0, forward - whole.forward_scratch) + 2 * size * rest,
        max(0, backward - whole.backward_scratch) + (2 * size + 4) * rest,
    )


def _fp8_casts(pipeline: Pipeline, rank: int) -> int:
    """The bytes of each matrix's two fp8 copies, and of one weight gradient in fp32."""
    setup, matrices = pipeline.model.setup, pipeline.model.inventory.matrices
    if setup.precision != "fp8":
        return 0
    blocks = (b for stage in pipeline.rank_stages[rank] for b in pipeline.layout.blocks[stage])
    like = pipeline.model.inventory.like
    sizes = [size for b in blocks for size in matrices(like(b), setup.tp, setup.ep).values()]
    return 2 * sum(sizes) * (setup.shard != "full") + 4 * max(sizes, default=0)


def _step_data(pipeline: Pipeline, rank: int) -> int:
    """The RoPE tables, a whole step's tokens, targets and lessons, and the kernels' workspaces."""
    setup, work = pipeline.model.setup, pipeline.model.work
    reads_tokens = setup.reads_samples(pipeline.layout, pipeline.rank_stages[rank])
    tensors = (2 * setup.architecture.mtp_layers + 3) * reads_tokens + setup.mask_documents
    tables = sum(table.bytes(work) for table in setup.architecture.specs.tables)
    workspace = _CUBLAS_WORKSPACE if setup.device == "cuda" else 0
    workspace *= 1 + pipeline.schedule.pairs_passes  # one for each thread
    tokens = tensors * 8 * work.tokens * setup.microbatches
    tokens += pipeline.teaching[rank].lessons
    return workspace + _fp8_casts(pipeline, rank) + tables + tokens
