"""manifest.json: what a checkpoint holds, and every check that needs no tensor.

docs/checkpoints.md specifies the format. Version 1 must open in every later release.
"""

import itertools
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from checkpoint.damage import DamagedCheckpoint, checksum, damaged, reading
from checkpoint.folders import MANIFEST, write_durably
from conf.version import __version__
from model.architecture import Architecture
from model.parameters import Box, model_parameters

__all__ = ["KINDS", "DamagedCheckpoint", "Manifest", "RunState", "read_manifest"]

FORMAT_VERSION = 1
KINDS = ("weight", "exp_avg", "exp_avg_sq")
TOKENIZER = "tokenizer"
ELEMENT_BYTES = 4
CHUNK_BYTES = 4 << 20
_MAX_CHUNK_BYTES = 1 << 30
_SHARD_NAME = re.compile(r"rank_[0-9]{5,}\.safetensors")
_PLAIN_NAME = re.compile(r"\w[\w.-]*")


@dataclass(frozen=True)
class RunState:
    """All but the tensors that a run needs to go on."""

    step: int
    tokens: int
    optimizer_steps: int
    run_id: str
    data: dict[str, Any]
    config: dict[str, Any]
    architecture: Architecture
    tokenizer_fingerprint: str


@dataclass(frozen=True)
class Slice:
    """A rectangular part of one kind of one logical tensor, as a shard stores it."""

    kind: str
    name: str
    offsets: tuple[int, ...]
    shape: tuple[int, ...]
    checksums: list[str]  # one for each chunk of its bytes

    @property
    def box(self) -> Box:
        return Box(self.offsets, self.shape)


@dataclass(frozen=True)
class Shard:
    """One rank's file."""

    size: int
    header_checksum: str
    slices: dict[str, Slice]  # by their keys in the file

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        slices = {
            key: Slice(**{**part, "offsets": tuple(part["offsets"]), "shape": tuple(part["shape"])})
            for key, part in values["slices"].items()
        }
        return cls(**{**values, "slices": slices})


@dataclass(frozen=True)
class Manifest:
    folder: Path
    state: RunState
    shapes: dict[str, tuple[int, ...]]
    shards: dict[str, Shard]
    tokenizer: dict[str, str]  # each file's checksum
    chunk_bytes: int
    format_version: int = FORMAT_VERSION
    written_by: str = f"pipeloom {__version__}"

    def tokenizer_files(self) -> dict[str, bytes]:
        files = {}
        for name, expected in self.tokenizer.items():
            with reading(self.folder, f"{TOKENIZER}/{name}"):
                files[name] = (self.folder / TOKENIZER / name).read_bytes()
            if checksum(files[name]) != expected:
                raise damaged(self.folder, f"{TOKENIZER}/{name} fails its checksum")
        return files


def tensor_shapes(architecture: Architecture) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in model_parameters(architecture).items()}


def write_manifest(manifest: Manifest) -> None:
    """Raises ValueError rather than write one that would not be read back."""
    _check_contents(manifest)
    fields = {name: value for name, value in vars(manifest).items() if name != "folder"}
    document = json.loads(json.dumps(fields, default=vars))
    document["checksum"] = _own_checksum(document)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in document.items())
    write_durably(manifest.folder / MANIFEST, [("{\n" + ",\n".join(lines) + "\n}\n").encode()])


def read_manifest(folder: Path) -> Manifest:
    folder = Path(folder)
    with reading(folder, MANIFEST):
        content = (folder / MANIFEST).read_bytes()
    try:
        document = json.loads(content)
        _check_version(folder, document["format_version"])
        manifest = _parse(folder, document)
        # Before the checksum, which catches the same edits but cannot name them.
        _check_contents(manifest)
        if document["checksum"] != _own_checksum(document):
            raise ValueError("it fails its checksum, so it was edited or corrupted")
    except (json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise damaged(folder, f"{MANIFEST} is not JSON ({error})") from error
    except ValueError as error:
        raise damaged(folder, f"{MANIFEST}: {error}") from error
    except KeyError as error:
        raise damaged(folder, f"{MANIFEST} lacks {error}") from error
    except (TypeError, AttributeError, OverflowError) as error:
        raise damaged(folder, f"{MANIFEST} is malformed ({error})") from error
    _check_files(manifest)
    return manifest


def _own_checksum(document: dict[str, Any]) -> str:
    """Of the values, not the text: other line ends or indentation change nothing."""
    values = {name: value for name, value in document.items() if name != "checksum"}
    return checksum(json.dumps(values, sort_keys=True, separators=(",", ":")).encode())


def _check_version(folder: Path, version: Any) -> None:
    if type(version) is not int or version < 1:
        raise ValueError(f"{version!r} is not a format version")
    if version > FORMAT_VERSION:
        raise DamagedCheckpoint(
            f"the checkpoint {folder} has format version {version}, which is newer than "
            f"pipeloom {__version__} can read (up to {FORMAT_VERSION})\nUpgrade Pipeloom."
        )


def _parse(folder: Path, document: dict[str, Any]) -> Manifest:
    architecture = Architecture.from_dict(document["state"]["architecture"])
    return Manifest(
        folder=folder,
        state=RunState(**{**document["state"], "architecture": architecture}),
        shapes={name: tuple(shape) for name, shape in document["shapes"].items()},
        shards={name: Shard.from_dict(shard) for name, shard in document["shards"].items()},
        tokenizer=dict(document["tokenizer"]),
        chunk_bytes=document["chunk_bytes"],
        format_version=document["format_version"],
        written_by=document["written_by"],
    )


def _check_contents(manifest: Manifest) -> None:
    for names, pattern in ((manifest.shards, _SHARD_NAME), (manifest.tokenizer, _PLAIN_NAME)):
        for name in names:
            if not pattern.fullmatch(name):
                raise ValueError(f"{name!r} is not the name of a file inside the checkpoint")
    if not 0 < manifest.chunk_bytes <= _MAX_CHUNK_BYTES or manifest.chunk_bytes % ELEMENT_BYTES:
        raise ValueError(f"{manifest.chunk_bytes!r} is not a chunk size")
    _check_shapes(manifest.shapes, manifest.state.architecture)
    boxes = defaultdict(list)
    for file, shard in manifest.shards.items():
        for key, part in shard.slices.items():
            if part.kind not in KINDS or part.name not in manifest.shapes:
                raise ValueError(f"{key} in {file} belongs to no tensor of the model")
            if not contains(manifest.shapes[part.name], part.box):
                raise ValueError(f"{key} in {file} has a shape or offsets outside its tensor")
            size = math.prod(part.shape) * ELEMENT_BYTES
            if len(part.checksums) != math.ceil(size / manifest.chunk_bytes):
                raise ValueError(f"{key} in {file} has the wrong number of checksums for its shape")
            boxes[part.kind, part.name].append(part.box)
    for kind, (name, shape) in itertools.product(KINDS, manifest.shapes.items()):
        if _corners(boxes[kind, name]) != _corners([Box((0,) * len(shape), shape)]):
            raise ValueError(f"the slices of {kind} {name} do not cover its shape exactly once")


def _check_shapes(shapes: dict[str, tuple[int, ...]], architecture: Architecture) -> None:
    if max(architecture.num_layers, architecture.mtp_layers) > len(shapes):
        raise ValueError("the architecture has more layers than there are tensors")
    expected = tensor_shapes(architecture)
    for name in {**expected, **shapes}:
        if shapes.get(name) != expected.get(name):
            raise ValueError(
                f"the shape of {name} is {shapes.get(name, 'missing')}, "
                f"but the architecture gives {expected.get(name, 'no such tensor')}"
            )


def contains(shape: tuple[int, ...], box: Box) -> bool:
    return len(shape) == len(box.offsets) == len(box.shape) and all(
        0 <= start <= start + length <= whole
        for start, length, whole in zip(box.offsets, box.shape, shape, strict=True)
    )


def _corners(boxes: Iterable[Box]) -> Counter[tuple[int, ...]]:
    """The mixed difference of "how many boxes cover this element", which is non-zero only at
    corners. Equal differences mean equal coverage, and they take linear time to find."""
    corners: Counter[tuple[int, ...]] = Counter()
    for box in boxes:
        edges = [((start, 1), (start + size, -1)) for start, size in zip(*box, strict=True)]
        for corner in itertools.product(*edges):
            point, signs = zip(*corner, strict=True)
            corners[point] += math.prod(signs)
    return corners


def _check_files(manifest: Manifest) -> None:
    for name, shard in manifest.shards.items():
        with reading(manifest.folder, name):
            size = (manifest.folder / name).stat().st_size
        if size != shard.size:
            fault = "is truncated" if size < shard.size else "has grown"
            raise damaged(manifest.folder, f"{name} {fault}: {size:,} bytes, not {shard.size:,}")
    manifest.tokenizer_files()
