"""The ranks' side of `pipeloom.load`. Rank 0 hears each call, and passes it on to the others."""

import json
import time
from collections import defaultdict
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from typing import Any

import safetensors.numpy
import safetensors.torch
import torch
import torch.distributed as dist

from checkpoint.agreement import SharedError, together
from checkpoint.folders import step_folder
from checkpoint.huggingface.carried import SOURCE_WRAPPER
from checkpoint.huggingface.config import export_config
from checkpoint.huggingface.tensors import MergedWeights, published_parts
from checkpoint.shards import Tensors, view_of
from checkpoint.slices import overlap
from model.families.tensors import Naming, TensorMap
from model.objectives.rollouts import Logprobs, PolicyGradient
from model.parameters import Box
from model.pieces import Piece
from support.errors import UserError
from support.log import log
from training.job.job import Job
from training.job.saved import write_note
from training.launch.failure import FolderMoved, RunFailure
from training.launch.rank import Rank
from training.learner import Learner, Metrics
from training.prompts import Prompts
from training.recording import Recorder
from training.rows import Rows, generate, run_rows
from training.saving import Saving

Answer = tuple[Any, bytes]  # a JSON value, and a safetensors file or nothing
_OF_RANK_0 = ("encode", "decode", "tensor")  # the others take no part, or are asked for theirs


def serve(caller: Connection, job: Job, rank: Rank) -> int:
    """A message is a line of JSON, and then tensors if it has any."""
    for notice in [job.headline, *job.notices]:
        log.info(notice)
    session = Session(job, rank)
    if rank.number == 0:
        limits = {"vocab_size": job.setup.architecture.vocab_size, "seq_len": job.setup.seq_len}
        _answer(caller, {"result": limits | {"dir": str(job.run_dir), "step": session.step}})
    while True:
        rank.activity.restart("wait" if rank.number else "idle", "the caller's next call")
        message = b"" if rank.number else _next_call(caller)
        is_own = message and json.loads(message.partition(b"\n")[0])["call"] in _OF_RANK_0
        line, _, tensors = (message if is_own else rank.host.broadcast(message)).partition(b"\n")
        if (call := (arguments := json.loads(line)).pop("call")) == "close":
            session.close()
            return 0
        if tensors:
            arrays = safetensors.numpy.load(tensors)
            arguments["rows"] = Rows(arrays.pop("tokens"), arrays.pop("lengths"), arrays)
        # Any other error may have left the ranks at different points, and ends the job.
        shared = (UserError,) if is_own else (SharedError, RunFailure)
        try:
            result, tensors = getattr(session, call)(**arguments)
            answer = {"result": result}
        except FolderMoved:
            raise
        except shared as error:
            answer, tensors = {"error": str(error)}, b""
        if rank.number == 0:
            _answer(caller, answer, tensors)


def _next_call(caller: Connection) -> bytes:
    try:
        return caller.recv_bytes()
    except (EOFError, OSError):
        return json.dumps({"call": "close"}).encode()


def _answer(caller: Connection, answer: dict[str, Any], tensors: bytes = b"") -> None:
    with suppress(OSError):  # the caller has gone, which the next call shows
        caller.send_bytes(json.dumps(answer).encode() + b"\n" + tensors)


class _NoDisplay:
    def show_step(self, metrics: Metrics) -> None:
        """The caller prints what it likes."""


class Session:
    """Its public methods are the calls. The caller has checked their arguments."""

    def __init__(self, job: Job, rank: Rank) -> None:
        self._job, self._rank, self._learner = job, rank, Learner(job, rank)
        self._engine, self._saving = self._learner.engine, Saving(self._learner)
        self._recorder = Recorder(
            self._learner, _NoDisplay(), lambda: write_note(job.run_dir, job.derived)
        )
        self._saved_step = self.step if self._learner.resumed else None
        self._tokens, self._started = 0, time.perf_counter()  # of the step under way
        self._owners: dict[str, list[tuple[int, Box]]] = defaultdict(list)

    @property
    def step(self) -> int:
        return self._learner.steps_done

    def logprobs(self, rows: Rows) -> Answer:
        return None, safetensors.numpy.save({"logprobs": run_rows(self._engine, rows, Logprobs())})

    def forward_backward(self, rows: Rows, loss: str, low: float, high: float) -> Answer:
        objective = Logprobs() if loss == "cross_entropy" else PolicyGradient(0, 0, loss, low, high)
        logprobs = run_rows(self._engine, rows, objective, trains=True)
        self._tokens += len(logprobs)
        fields = {name: torch.from_numpy(values) for name, values in rows.fields.items()}
        total = objective.token_losses(torch.from_numpy(logprobs), fields).double().sum()
        return total.item(), safetensors.numpy.save({"logprobs": logprobs})

    def optim_step(self, lr: float | None) -> Answer:
        learner, lr = self._learner, self._job.config.optim.lr if lr is None else lr
        result = self._engine.optim_step(learner.optimizer, lr)
        learner.count_step(self._tokens)
        seconds = time.perf_counter() - self._started
        metrics = learner.step_metrics(result, lr, self._tokens, seconds)
        self._tokens, self._started = 0, time.perf_counter()
        self._recorder.start()
        self._recorder.log(metrics)
        wishes = self._rank.host.gather_numbers(
            [learner.wants_to_save(), self._recorder.is_asked_to_stop]
        )
        learner.save_agreed, stops = map(any, zip(*wishes, strict=True))
        if stops or self._saving.is_due():
            self.save()
        if stops:
            raise RunFailure(f"a callback has ended the run, and step {self.step} is saved")
        return metrics, b""

    def generate(self, prompts: list[list[int]], stop: list[int] | None, **settings: Any) -> Answer:
        stop_ids = self._prompts.stop_ids if stop is None else stop
        return generate(self._engine, prompts, stop_ids, **settings), b""

    def encode(self, prompts: list[Any]) -> Answer:
        return self._prompts.encode(prompts), b""

    def decode(self, replies: list[list[int]]) -> Answer:
        return list(map(self._prompts.decode, replies)), b""

    def save(self) -> Answer:
        if self._saved_step != self.step:
            self._recorder.start()
            self._recorder.sync()
            self._saving.save()
            self._saving.finish()
            self._saved_step = self.step
        return str(step_folder(self._job.run_dir, self.step)), b""

    def tensor_names(self) -> Answer:
        if not self._owners:
            own = [(piece.name, piece.box) for piece in self._own_pieces.values()]
            for number, pieces in enumerate(self._rank.host.gather(own)):
                for name, box in pieces:
                    self._owners[name].append((number, Box(*map(tuple, box))))
        rank = self._rank
        return together(rank.host.gather, lambda: rank.number or list(self._published))[0], b""

    def tensor(self, name: str, dtype: str) -> Answer:
        parts = self._published[name]
        merged = MergedWeights(self._job.setup.architecture, self._fetch)
        blocks = [block.flatten() for block in merged.published(parts, getattr(torch, dtype))]
        whole = torch.cat(blocks).view(next(iter(parts.values())).shape)
        return None, safetensors.torch.save({name: whole})

    def send(self, name: str, box: list[list[int]]) -> Answer:
        """Rank 0's call to the others, for their parts of a region of a parameter."""
        for number, held in self._owners[name]:
            if number == self._rank.number and (part := overlap(held, Box(*map(tuple, box)))):
                dist.send(self._part(name, held, part), 0, self._rank.host.group)
        return None, b""

    def close(self) -> None:
        self._engine.weights.wait_for_all_gather()
        self._recorder.finish(failed=False)

    def _fetch(self, tensors: Tensors) -> None:
        for piece in tensors["weight"]:
            call = {"call": "send", "name": piece.name, "box": piece.box}
            self._rank.host.broadcast(json.dumps(call).encode())
            for number, held in self._owners[piece.name]:
                if not (part := overlap(held, piece.box)):
                    continue
                if number:
                    values = piece.tensor.new_empty(part.shape)
                    dist.recv(values, number, self._rank.host.group)
                view_of(piece, part).copy_(values if number else self._part(piece.name, held, part))

    def _part(self, name: str, held: Box, part: Box) -> torch.Tensor:
        values = view_of(self._own_pieces[name, held], part).cpu().contiguous()
        return values.float() if values.is_floating_point() else values

    @cached_property
    def _own_pieces(self) -> dict[tuple[str, Box], Piece]:
        pieces = self._learner.tensors(owned_only=True)["weight"]
        return {(piece.name, piece.box): piece for piece in pieces}

    @cached_property
    def _published(self) -> dict[str, TensorMap]:
        model = self._job.setup.architecture
        family = export_config(model, self._job.setup.seq_len).family
        source = json.loads(self._job.tokenizer_files.get(SOURCE_WRAPPER, b"{}"))
        wrapper = family.wrappers.get(source.get("model_type"))
        return published_parts(model, family, Naming(wrapper.prefix) if wrapper else Naming())

    @cached_property
    def _prompts(self) -> Prompts:
        return Prompts(self._job)
