"""manifest.json: what a checkpoint holds, and every check that needs no tensor.

docs/development/formats.md specifies the format.
"""

import json
import re
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from checkpoint.base import Base
from checkpoint.damage import (
    DamagedCheckpoint,
    check_size,
    checksum,
    damaged,
    file_checksum,
    parsing,
    reading,
)
from checkpoint.folders import MANIFEST, write_durably
from checkpoint.index import INDEX, Page, PagedIndex
from checkpoint.migrations import upgrade
from checkpoint.slices import ELEMENT_BYTES
from model.assembled import Model, model_parameters
from model.families import Catalog
from support.errors import UserError
from support.text import shown, some
from support.version import __version__

FORMAT_VERSION = 2
KINDS = ("weight", "exp_avg", "exp_avg_sq")  # what AdamW saves; the format needs only the first
TOKENIZER = "tokenizer"
# These never change during a job. The manifest has each under its name without the suffix.
CARRIED = "carried.safetensors"  # a published model's tensors that the run leaves alone
REFERENCE_FILE = "reference.safetensors"  # DPO's scores
CHUNK_BYTES = 4 << 20
_MAX_CHUNK_BYTES = 1 << 30
_SHARD_NAME = re.compile(r"rank_[0-9]{5,}\.safetensors")
_PLAIN_NAME = re.compile(r"\w[\w.-]*|additional_chat_templates/[^/\0]*\.jinja")


@dataclass(frozen=True)
class RunState:
    """Everything that a run needs to resume, except the tensors."""

    step: int
    tokens: int
    optimizer_steps: int
    run_id: str
    data: dict[str, Any]
    config: dict[str, Any]
    architecture: Model
    tokenizer_fingerprint: str
    base: Base | None = None  # None if the run began from fresh weights


@dataclass(frozen=True)
class RankFile:
    size: int
    header_checksum: str
    table_checksum: str | None  # of its table of chunk checksums, if it has one


@dataclass(frozen=True)
class KeptFile:
    size: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    folder: Path
    state: RunState
    shapes: dict[str, tuple[int, ...]]
    shards: dict[str, RankFile]
    index: PagedIndex
    tokenizer: dict[str, str]  # each file's checksum
    chunk_bytes: int
    kept: dict[str, KeptFile] = field(default_factory=dict)  # by the files' names
    format_version: int = FORMAT_VERSION
    written_by: str = f"pipeloom {__version__}"
    # For the files that have no table of checksums: each slice's shape and checksums, by key.
    listed: dict[str, dict[str, tuple[tuple[int, ...], list[str]]]] = field(default_factory=dict)

    @property
    def fingerprint(self) -> str:
        """Of all that the checkpoint's files hold."""
        return checksum(json.dumps([self.shards, self.listed], default=vars).encode())

    @property
    def kinds(self) -> dict[str, tuple[str, ...]]:
        """The kinds of state that each tensor has."""
        return self.index.kinds

    def tokenizer_files(self) -> dict[str, bytes]:
        files = {}
        for name, expected in self.tokenizer.items():
            with reading(self.folder, f"{TOKENIZER}/{name}"):
                files[name] = (self.folder / TOKENIZER / name).read_bytes()
            if checksum(files[name]) != expected:
                raise damaged(self.folder, f"{TOKENIZER}/{name} fails its checksum")
        return files

    def kept_file(self, name: str) -> Path | None:
        """Its path, once all of it is verified."""
        if name not in self.kept:
            return None
        with reading(self.folder, name):
            if file_checksum(self.folder / name) != self.kept[name].checksum:
                raise damaged(self.folder, f"{name} fails its checksum")
        return self.folder / name

    def check_kept_files(self) -> None:
        for name in self.kept:
            self.kept_file(name)


def tensor_shapes(architecture: Model) -> dict[str, tuple[int, ...]]:
    return {name: spec.shape for name, spec in model_parameters(architecture).items()}


def write_manifest(manifest: Manifest) -> None:
    """Raises ValueError rather than write one that would not be read back."""
    index, state = manifest.index, manifest.state
    fields = {k: value for k, value in vars(manifest).items() if k not in ("folder", "listed")}
    fields |= {"index": {"size": index.size, "checksum": index.checksum}, "kinds": index.roots}
    fields["state"] = vars(state) | {"architecture": state.architecture.to_dict()}
    fields |= {Path(name).stem: file for name, file in fields.pop("kept").items()}
    fields["base"] = fields["state"].pop("base")  # the format has it beside `state`
    document = json.loads(json.dumps(fields, default=vars))
    _check_contents(document, state.architecture)
    _check_kinds(manifest.kinds, manifest.shapes)
    document["checksum"] = _own_checksum(document)
    lines = (f"{json.dumps(name)}: {json.dumps(value)}" for name, value in document.items())
    write_durably(manifest.folder / MANIFEST, [("{\n" + ",\n".join(lines) + "\n}\n").encode()])


def read_manifest(folder: Path) -> Manifest:
    """The manifest, once every file that it names is found to be there at its size."""
    manifest = read_manifest_only(folder)
    _check_files(manifest)
    return manifest


def read_manifest_only(folder: Path) -> Manifest:
    """Touches no other file, so that all ranks of a large job can call it at once."""
    folder = Path(folder)
    with reading(folder, MANIFEST):
        content = (folder / MANIFEST).read_bytes()
    with parsing(folder, MANIFEST):
        document = json.loads(content)
        _check_version(folder, document["format_version"])
        # Check the contents first: the checksum catches the same edits, but cannot name them.
        architecture = Model.from_dict(document["state"]["architecture"])
        _check_contents(document, architecture)
        manifest = _parse(folder, upgrade(document), architecture)
        _check_kinds(manifest.kinds, manifest.shapes)
        if document["checksum"] != _own_checksum(document):
            raise ValueError("it fails its checksum, so it was edited or corrupted")
    return manifest


def with_catalog(
    manifest: Manifest, catalog: Catalog | None, option: str = "plugins=[FILE]"
) -> Manifest:
    """The manifest with a model that can be built. `option` is how the user names a plug-in.

    A checkpoint holds the names of a plug-in's family and parts, and never its code.
    """
    state, catalog = manifest.state, catalog or Catalog()
    theirs = some([str(name) for name in state.config.get("plugins", [])])
    if missing := catalog.missing(state.architecture):
        raise UserError(
            f"the checkpoint {manifest.folder} needs a plug-in for {shown(' and '.join(missing))}\n"
            f"Its run had these plug-ins: {theirs}. If you trust them, add {option}."
        )
    architecture = replace(state.architecture, catalog=catalog)
    if difference := _shape_difference(manifest.shapes, architecture):
        raise UserError(
            f"the plug-ins build another model than {manifest.folder} holds: {difference}\n"
            f"Use them as they were when it was saved: {theirs}."
        )
    return replace(manifest, state=replace(state, architecture=architecture))


def _own_checksum(document: dict[str, Any]) -> str:
    """Checksum the values, not the text, so that line ends and indentation don't matter."""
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


def _parse(folder: Path, document: dict[str, Any], architecture: Model) -> Manifest:
    base = document["base"] and Base(**document["base"])
    roots = {
        name: {kind: Page(*root) for kind, root in kinds.items()}
        for name, kinds in document["kinds"].items()
    }
    return Manifest(
        folder=folder,
        state=RunState(**{**document["state"], "architecture": architecture, "base": base}),
        shapes=_shapes_in(document),
        shards={
            name: RankFile(shard["size"], shard["header_checksum"], shard.get("table_checksum"))
            for name, shard in document["shards"].items()
        },
        index=PagedIndex(folder, roots=roots, **document["index"]),
        tokenizer=dict(document["tokenizer"]),
        chunk_bytes=document["chunk_bytes"],
        kept={
            name: KeptFile(**record)
            for name in (CARRIED, REFERENCE_FILE)
            if (record := document.get(Path(name).stem))
        },
        format_version=document["format_version"],
        written_by=document["written_by"],
        listed=document.get("listed", {}),
    )


def _shapes_in(document: dict[str, Any]) -> dict[str, tuple[int, ...]]:
    return {name: tuple(shape) for name, shape in document["shapes"].items()}


def _check_contents(document: dict[str, Any], architecture: Model) -> None:
    for files, pattern in (("shards", _SHARD_NAME), ("tokenizer", _PLAIN_NAME)):
        for name in document[files]:
            if not pattern.fullmatch(name):
                raise ValueError(f"{name!r} is not the name of a file inside the checkpoint")
    chunk_bytes = document["chunk_bytes"]
    if not 0 < chunk_bytes <= _MAX_CHUNK_BYTES or chunk_bytes % ELEMENT_BYTES:
        raise ValueError(f"{chunk_bytes!r} is not a chunk size")
    _check_shapes(_shapes_in(document), architecture)


def _check_kinds(kinds: dict[str, tuple[str, ...]], shapes: dict[str, tuple[int, ...]]) -> None:
    if unknown := kinds.keys() - shapes.keys():
        raise ValueError(f"{min(unknown)} is no tensor of the model")
    for name in shapes:
        if "weight" not in kinds.get(name, ()):
            raise ValueError(f"{name} has no weight")


def _check_shapes(shapes: dict[str, tuple[int, ...]], architecture: Model) -> None:
    if max(architecture.num_layers, architecture.mtp_layers) > len(shapes):
        raise ValueError("the architecture has more layers than there are tensors")
    # Reading loads no plug-in, so `with_catalog` checks such a model.
    if architecture.catalog.missing(architecture):
        return
    if difference := _shape_difference(shapes, architecture):
        raise ValueError(difference)


def _shape_difference(shapes: dict[str, tuple[int, ...]], architecture: Model) -> str | None:
    expected = tensor_shapes(architecture)
    for name in {**expected, **shapes}:
        if shapes.get(name) != expected.get(name):
            return (
                f"the shape of {name} is {shapes.get(name, 'missing')}, "
                f"but the architecture gives {expected.get(name, 'no such tensor')}"
            )
    return None


def _check_files(manifest: Manifest) -> None:
    sizes = {name: shard.size for name, shard in manifest.shards.items()}
    if manifest.index.content is None:
        sizes[INDEX] = manifest.index.size
    sizes |= {name: file.size for name, file in manifest.kept.items()}
    for name, size in sizes.items():
        with reading(manifest.folder, name):
            check_size(manifest.folder, name, (manifest.folder / name).stat().st_size, size)
    manifest.tokenizer_files()
