"""Runs one rank's part of a program. It knows no schedule, and never waits for a GPU."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from model.layout import Layout
from model.microbatch import Microbatch
from model.ops.weight_gradients import WeightGradients, Work, run_deferred
from model.stage import Stage
from parallel.activity import ActivityLog
from parallel.device import DTYPES, CopyStream
from parallel.offload import Offloaded
from parallel.p2p import Links
from parallel.paired_passes import PairedPasses, Pass
from parallel.schedule import Action, Op, Program
from parallel.schedule.offloading import Moves, offload_moves
from parallel.setup import Setup


class _Address(NamedTuple):
    stage: int  # the stage that produced the tensors
    microbatch: int
    gradient: bool


@dataclass
class _Transfer:
    tensors: Sequence[Tensor]
    arriving: list[dist.Work] = field(default_factory=list)
    recv: Action | None = None


class _Graph(NamedTuple):
    """What a forward keeps for its backward. Holding gradient edges lets the outputs be freed."""

    inputs: Sequence[Tensor]
    outputs: list[GradientEdge | None]  # None for an output that needs no gradient


class Executor:
    def __init__(
        self,
        setup: Setup,
        layout: Layout,
        stages: dict[int, Stage],
        weight_gradients: WeightGradients,
        links: Links,
        activity: ActivityLog,
        device: torch.device,
        pair: PairedPasses | None = None,
    ) -> None:
        self._pair = pair or PairedPasses(device)
        self.setup, self.layout, self.stages = setup, layout, stages
        self.weight_gradients, self.links, self.activity = weight_gradients, links, activity
        self.device, self._boundary_shape = device, setup.boundary_shape  # in this run
        self.last_stage = len(layout.stages) - 1
        self.copies = CopyStream(device) if setup.offload else None
        self._in_transit: dict[_Address, _Transfer] = {}
        self._graphs: dict[tuple[int, int], _Graph] = {}
        self._weight_work: dict[tuple[int, int], Work] = {}
        self._frozen_stages = 0
        self._moves: dict[Action, Moves] = {}
        self._offloaded: dict[tuple[int, int], Offloaded] = {}

    def run(
        self,
        program: Program,
        batches: Sequence[Microbatch],
        stage_finished: Callable[[int], None] | None = None,
        seq_len: int | None = None,
    ) -> list[Tensor]:
        """Run the program. On the rank with the head, return each micro-batch's loss sums.

        `stage_finished` is called as soon as a stage's gradients are complete. `seq_len` is
        that of the samples, if they are shorter than the set-up's.
        """
        losses: list[Tensor] = []
        finished: Counter[int] = Counter()
        actions = program.ranks[self.links.rank]
        self._moves = offload_moves(actions) if self.copies else {}
        self._frozen_stages, (rows, width) = program.frozen_stages, self.setup.boundary_shape
        self._boundary_shape = rows * (seq_len or self.setup.seq_len) // self.setup.seq_len, width
        pairs, coming = program.pairs(self.links.rank), iter(actions)
        for action in coming:
            if action.peer is None:
                self.links.release_sent(self._note_wait_for_send)
            if moves := self._moves.get(action):
                self._move_activations(moves)
            match action.op:
                case Op.RECV:
                    self._receive(action)
                case Op.SEND:
                    self._send(action)
                case Op.FORWARD:
                    self._forward(action, batches[action.microbatch], losses)
                case Op.BACKWARD if action in pairs:
                    self._run_pair(action, next(coming), batches, losses)
                case Op.BACKWARD:
                    self._backward(action)
                case Op.BACKWARD_INPUT:
                    with self.weight_gradients.deferring() as work:
                        self._backward(action)
                    self._weight_work[action.stage, action.microbatch] = work
                case Op.BACKWARD_WEIGHT:
                    self._backward_weight(action)
            if stage_finished and action.op in (Op.BACKWARD, Op.BACKWARD_WEIGHT):
                finished[action.stage] += 1
                if finished[action.stage] == program.microbatches:
                    stage_finished(action.stage)
        self.activity.begin("wait", "its last sends to be received")
        self.links.finish_sends()
        return losses

    def _run_pair(
        self, backward: Action, forward: Action, batches: Sequence[Microbatch], losses: list[Tensor]
    ) -> None:
        """Interleave two passes. The backward goes first, as it reaches an all-to-all sooner."""
        if moves := self._moves.get(forward):
            self._move_activations(moves)
        batch, computing = batches[forward.microbatch], partial(self.activity.begin, "compute")
        self._pair.run(
            Pass(partial(self._backward, backward), partial(computing, backward)),
            Pass(partial(self._forward, forward, batch, losses), partial(computing, forward)),
        )

    def _forward(self, action: Action, batch: Microbatch, losses: list[Tensor]) -> None:
        stage = action.stage
        training = torch.is_grad_enabled() and stage >= self._frozen_stages
        inputs = self._take(_Address(stage - 1, action.microbatch, False)) if stage else []
        self.activity.begin("compute", action)
        inputs = [
            tensor.requires_grad_(stage > self._frozen_stages and training) for tensor in inputs
        ]
        with torch.set_grad_enabled(training), self._saving(action, inputs):
            outputs = self.stages[stage](batch, *inputs)
        if training:
            edges = [get_gradient_edge(x) if x.requires_grad else None for x in outputs]
            self._graphs[stage, action.microbatch] = _Graph(inputs, edges)
        if stage == self.last_stage:
            losses.append(outputs[0])
        else:
            self._put(action, [output.detach() for output in outputs], gradient=False)

    def _backward(self, action: Action) -> None:
        graph = self._graphs.pop((action.stage, action.microbatch))
        if action.stage == self.last_stage:  # the head has its gradients, and takes none
            gradients: Sequence[Tensor] = [torch.empty(0, device=self.device)] * len(graph.outputs)
        else:
            gradients = self._take(_Address(action.stage + 1, action.microbatch, True))
        self.activity.begin("compute", action)
        with torch.autograd.set_multithreading_enabled(False):  # handing over to a thread is slow
            pairs = [pair for pair in zip(graph.outputs, gradients, strict=True) if pair[0]]
            outputs, gradients = zip(*pairs, strict=True)
            torch.autograd.backward(outputs, gradients)
        if offloaded := self._offloaded.pop((action.stage, action.microbatch), None):
            offloaded.finish()
        if action.stage > self._frozen_stages:
            self._put(action, [_gradient_of(tensor) for tensor in graph.inputs], gradient=True)

    def _backward_weight(self, action: Action) -> None:
        self.activity.begin("compute", action)
        run_deferred(self._weight_work.pop((action.stage, action.microbatch)))

    def _saving(self, forward: Action, inputs: Sequence[Tensor]) -> AbstractContextManager[None]:
        if not (self.copies and self._moves[forward].offload):
            return nullcontext()
        offloaded = Offloaded(self.copies, kept=inputs)
        self._offloaded[forward.stage, forward.microbatch] = offloaded
        return offloaded.saving()

    def _move_activations(self, moves: Moves) -> None:
        for key in moves.release:
            self._offloaded[key].release()
        if moves.fetch:
            self._offloaded[moves.fetch].fetch()

    def _receive(self, action: Action) -> None:
        assert action.peer is not None
        self.activity.begin("transfer", action)
        count = self.layout.hidden_states_after(action.stage - action.gradient)
        shape, dtype = self._boundary_shape, DTYPES[self.setup.precision]
        buffers = [torch.empty(shape, dtype=dtype, device=self.device) for _ in range(count)]
        works = [self.links.receive(buffer, action.peer) for buffer in buffers]
        transfer = self._in_transit[_address(action)] = _Transfer(buffers, works, action)
        if not self.setup.overlap_p2p:
            self._await(transfer)

    def _send(self, action: Action) -> None:
        assert action.peer is not None
        self.activity.begin("transfer" if self.setup.overlap_p2p else "wait", action)
        for tensor in self._in_transit.pop(_address(action)).tensors:
            if self.setup.overlap_p2p:
                self.links.send_and_release(tensor.contiguous(), action.peer)
            else:
                self.links.send(tensor.contiguous(), action.peer).wait()

    def _note_wait_for_send(self) -> None:
        self.activity.begin("wait", "an earlier send to be received")

    def _put(self, action: Action, tensors: list[Tensor], gradient: bool) -> None:
        """Leave a compute's result for its send, or for the neighbouring stage on this rank."""
        self._in_transit[_Address(action.stage, action.microbatch, gradient)] = _Transfer(tensors)

    def _take(self, address: _Address) -> Sequence[Tensor]:
        transfer = self._in_transit.pop(address)
        self._await(transfer)
        return transfer.tensors

    def _await(self, transfer: _Transfer) -> None:
        if transfer.recv and transfer.arriving:
            self.activity.begin("wait", transfer.recv)
        while transfer.arriving:
            transfer.arriving.pop(0).wait()


def _address(transfer: Action) -> _Address:
    return _Address(transfer.stage, transfer.microbatch, transfer.gradient)


def _gradient_of(leaf: Tensor) -> Tensor:
    assert leaf.grad is not None
    return leaf.grad
