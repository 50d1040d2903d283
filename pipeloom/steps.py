"""`pipeloom.load`: a training loop of one's own, on ranks that run in other processes."""

import json
import math
import secrets
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import safetensors.numpy

from pipeloom.child import Child, Error, Settings

if TYPE_CHECKING:
    from torch import Tensor

Row = Mapping[str, Any]
Arrays = dict[str, np.ndarray[Any, Any]]
_RL_FIELDS = ("advantages", "logprobs")
_FIELDS = ("weights", *_RL_FIELDS)
# Each loss's fields, and the bounds of the ratio to the sampler's probability that it takes.
_LOSSES: dict[str, tuple[tuple[str, ...], dict[str, float]]] = {
    "cross_entropy": (("weights",), {}),
    "importance_sampling": (_RL_FIELDS, {}),
    "ppo": (_RL_FIELDS, {"low": 0.8, "high": 1.2}),
    "cispo": (_RL_FIELDS, {"high": 5.0}),
}


@dataclass(frozen=True)
class Result:
    loss: float
    logprobs: list[list[float]] = field(repr=False)


def load(overrides: Settings = ()) -> "Stepper":
    """Start the ranks. On any node but the first, it serves that one's calls, and then exits."""
    ours, theirs = Pipe()
    with theirs:
        child = Child("load", overrides, theirs.fileno())
    return Stepper(child, ours)


class Stepper:
    """A row is a dict. Its `tokens` are n ids, and each other field has n − 1 numbers."""

    def __init__(self, child: Child, connection: Connection) -> None:
        self._child, self._connection = child, connection
        self._close = weakref.finalize(self, _close, child, connection)
        self._unanswered, self._has_gradient = 1, False
        try:
            facts, _ = self._receive()
        except KeyboardInterrupt:
            child.process.kill()
            raise
        self.dir, self.step = Path(facts["dir"]), int(facts["step"])
        self.vocab_size, self.seq_len = int(facts["vocab_size"]), int(facts["seq_len"])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """End the ranks. Nothing is saved."""
        if self._unanswered and self._close.alive:  # an interrupted call is not waited for
            self._child.process.kill()
        self._close()

    def logprobs(self, rows: Iterable[Row]) -> list[list[float]]:
        """For each row, the logprob of each token after its first."""
        if not (arrays := self._arrays(rows, (), ())):
            return []
        return _by_row(self._call("logprobs", arrays)[1], arrays)

    def forward_backward(
        self, rows: Iterable[Row], loss: str = "cross_entropy", **bounds: float
    ) -> Result:
        """Add the gradient of a plain sum over the targets, each times its `weights`."""
        if loss not in list(_LOSSES):  # a list, as `loss` may be unhashable
            raise Error(f"loss is {loss!r}\nChoose from {', '.join(_LOSSES)}.")
        needed, usual = _LOSSES[loss]
        if odd := [key for key in bounds if key not in usual]:
            raise Error(f"{odd[0]} has no effect with loss={loss}\nRemove it.")
        given = {key: _number(key, value) for key, value in bounds.items()}
        if (settings := {"low": 0, "high": 0} | usual | given)["low"] > settings["high"]:
            raise Error("low is above high\nGive the bounds of the ratio, such as 0.8 and 1.2.")
        if not (arrays := self._arrays(rows, needed, ("weights",))):
            return Result(0.0, [])
        self._has_gradient = True
        total, tensors = self._call("forward_backward", arrays, loss=loss, **settings)
        return Result(total, _by_row(tensors, arrays))

    def optim_step(self, lr: float | None = None) -> dict[str, float]:
        """Clip and apply the gradient if it is finite, by default at `optim.lr`."""
        lr = None if lr is None else _number("lr", lr)
        if not self._has_gradient:
            raise Error("there is no gradient to apply\nCall forward_backward first.")
        self._has_gradient, self.step = False, self.step + 1
        metrics: dict[str, float] = self._call("optim_step", lr=lr)[0]
        return metrics

    def generate(
        self,
        prompts: Iterable[Any],
        max_tokens: int = 128,
        temperature: float = 1.0,
        seed: int | None = None,
        stop: Sequence[int] | None = None,
    ) -> list[Any]:
        """Ids for a prompt of ids, with the stop token. Text for a text, or for messages."""
        if isinstance(prompts, str):
            raise Error("the prompts are one text\nGive a list of them.")
        given = list(prompts)
        texts = [number for number, prompt in enumerate(given) if _is_text(prompt)]
        encoded = dict(zip(texts, self.encode([given[n] for n in texts]), strict=True))
        ids = [
            encoded.get(n) or self._ids(each, f"prompt {n}", 1).tolist()
            for n, each in enumerate(given)
        ]
        seed = secrets.randbits(63) if seed is None else seed
        if (
            not (isinstance(seed, Integral) and isinstance(max_tokens, Integral))
            or seed < 0
            or max_tokens < 1
        ):
            raise Error(
                "max_tokens or seed is out of range\nGive whole numbers, from 1 and from 0."
            )
        if (needed := max(map(len, ids), default=0) + max_tokens - 1) > self.seq_len:
            raise Error(
                f"a prompt with max_tokens={max_tokens} needs train.seq_len={needed}, and that is "
                f"{self.seq_len}\nLower max_tokens, or load with a higher train.seq_len."
            )
        settings: dict[str, Any] = {"max_tokens": int(max_tokens), "seed": int(seed)}
        stops = self._ids(stop, "stop", 0).tolist() if stop is not None else None
        settings["temperature"] = _number("temperature", temperature)
        replies = self._call("generate", prompts=ids, stop=stops, **settings)[0]
        decoded = dict(zip(texts, self.decode([replies[n] for n in texts]), strict=True))
        return [decoded.get(number, reply) for number, reply in enumerate(replies)]

    def encode(self, prompts: Iterable[Any]) -> list[list[int]]:
        """The ids of each text or list of messages, through the chat template if there is one."""
        if isinstance(prompts, str) or not all(map(_is_text, given := list(prompts))):
            raise Error("the prompts are no list of texts\nGive texts, or lists of messages.")
        return self._call("encode", prompts=given)[0] if given else []

    def decode(self, replies: Iterable[Sequence[int]]) -> list[str]:
        ids = [self._ids(each, f"reply {n}", 0).tolist() for n, each in enumerate(replies)]
        return self._call("decode", replies=ids)[0] if ids else []

    def weights(self, dtype: Any = "float32") -> Iterator[tuple[str, "Tensor"]]:
        """The tensors of a merged export, on the CPU, one at a time."""
        from safetensors.torch import load

        if (dtype := str(dtype).removeprefix("torch.")) not in ("float32", "bfloat16", "float16"):
            raise Error(f"dtype is {dtype}\nChoose from float32, bfloat16 and float16.")
        for name in self._call("tensor_names")[0]:
            yield name, load(self._call("tensor", name=name, dtype=dtype)[1])[name]

    def save(self) -> Path:
        """Write a checkpoint of the last whole step, and return its folder."""
        return Path(self._call("save")[0])

    def _arrays(
        self, rows: Iterable[Row], needed: Sequence[str], optional: Sequence[str]
    ) -> Arrays:
        """The rows' fields, laid end to end."""
        columns: dict[str, list[Any]] = {name: [] for name in ("tokens", *needed, *optional)}
        for number, row in enumerate(rows if isinstance(rows, Iterable) else [rows]):
            where = f"row {number}"
            if not isinstance(row, Mapping):
                raise Error(f"{where} is no dict\nWrite the rows like [{{'tokens': [1, 2]}}].")
            if odd := [key for key in row if key not in ("tokens", *_FIELDS)]:
                raise Error(f"{where} has {odd[0]!r}\nIts fields are tokens, {', '.join(_FIELDS)}.")
            if missing := [key for key in ("tokens", *needed) if key not in row]:
                raise Error(f"{where} has no {missing[0]}\nAdd that field.")
            columns["tokens"].append(tokens := self._ids(row["tokens"], where, 1))
            if len(tokens) > self.seq_len:
                raise Error(
                    f"{where} has {len(tokens)} tokens, and train.seq_len is {self.seq_len}\n"
                    "Shorten it, or load with a higher train.seq_len."
                )
            for name in columns.keys() - {"tokens"}:
                values = _array(row.get(name, np.ones(len(tokens) - 1)), "fiub")
                if (
                    values is None
                    or len(values) != len(tokens) - 1
                    or not np.all(abs(values) < 3e38)  # finite as a float32 too
                ):
                    raise Error(
                        f"{where}: its {name} are not {len(tokens) - 1} finite numbers\n"
                        "Give one for each token after the first."
                    )
                columns[name].append(values.astype(np.float32))
        if not columns["tokens"]:
            return {}
        lengths = np.array(list(map(len, columns["tokens"])))
        return {name: np.concatenate(own) for name, own in columns.items()} | {"lengths": lengths}

    def _ids(self, given: Any, where: str, least: int) -> np.ndarray[Any, Any]:
        ids = _array(given, "iu")
        if ids is None or len(ids) < least or not np.all((ids >= 0) & (ids < self.vocab_size)):
            raise Error(
                f"{where}: its tokens are no list of ids from 0 to {self.vocab_size - 1}\n"
                "Give whole numbers from the model's tokenizer, and at least one."
            )
        return ids.astype(np.int64)

    def _call(self, call: str, arrays: Arrays | None = None, **arguments: Any) -> tuple[Any, bytes]:
        if not self._close.alive:
            raise Error("the trainer is closed\nCall pipeloom.load again.")
        while self._unanswered:  # Ctrl-C has left a call to finish by itself
            self._next_answer()
        line = json.dumps({"call": call, **arguments}, default=str).encode()
        tensors = safetensors.numpy.save(arrays) if arrays else b""
        with suppress(OSError):  # the answer tells why
            self._connection.send_bytes(line + b"\n" + tensors)
        self._unanswered += 1
        return self._receive()

    def _receive(self) -> tuple[Any, bytes]:
        line, _, tensors = self._next_answer().partition(b"\n")
        if "error" in (answer := json.loads(line)):
            raise Error(answer["error"])
        return answer["result"], tensors

    def _next_answer(self) -> bytes:
        try:
            self._connection.poll(None)
            message = self._connection.recv_bytes()
        except (EOFError, OSError):
            self._close.detach()
            self._connection.close()
            self._child.result()
            raise SystemExit(0) from None  # this node has only served the first one's calls
        self._unanswered -= 1
        return message


def _close(child: Child, connection: Connection) -> None:
    with suppress(OSError), connection:
        connection.send_bytes(json.dumps({"call": "close"}).encode())
    with suppress(Error):  # the child has printed it
        child.result()


def _array(given: Any, kinds: str) -> np.ndarray[Any, Any] | None:
    """A list, an array or a tensor as a flat array, if its dtype is of one of numpy's `kinds`."""
    with suppress(ValueError, TypeError):
        array = np.asarray(given.tolist() if hasattr(given, "detach") else given)
        return array if array.ndim == 1 and (array.dtype.kind in kinds or not len(array)) else None
    return None


def _number(name: str, value: Any) -> float:
    if not (isinstance(value, Real) and 0 <= float(value) < math.inf):
        raise Error(f"{name} is {value!r}\nGive a finite number from 0.")
    return float(value)


def _is_text(prompt: Any) -> bool:
    are_messages = isinstance(prompt, list) and prompt and all(isinstance(m, dict) for m in prompt)
    return isinstance(prompt, str) or bool(are_messages)


def _by_row(tensors: bytes, arrays: Arrays) -> list[list[float]]:
    logprobs, ends = safetensors.numpy.load(tensors)["logprobs"], np.cumsum(arrays["lengths"] - 1)
    return [own.tolist() for own in np.split(logprobs, ends[:-1])]
