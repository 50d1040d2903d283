"""A published model's weights: fetched and checked once, then read in slices by each rank."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch
from safetensors.torch import save
from torch import Tensor

from checkpoint.huggingface.config import Quantization, read_pretrained
from checkpoint.huggingface.quantized import FLOATS, FORMATS, Quantized
from checkpoint.huggingface.repository import CONFIG, INDEX, SINGLE, Repository
from model.assembled import Model
from model.families import Catalog
from model.families.tensors import MTP, Index, Naming
from model.parameters import EMBEDDING, HEAD
from model.pieces import Piece, row_blocks
from support.progress import progress
from support.text import shown

_DERIVED = "rotary_emb.inv_freq"  # old files store it, and transformers too computes it anew
_MISMATCH = "Use weights and a config.json that belong together."

T = TypeVar("T")


def fetch_weights(name_or_folder: str, architecture: Model) -> Path:
    """A local folder whose safetensors files hold exactly this architecture's tensors."""
    repository = Repository(str(name_or_folder))
    paths = _weight_files(repository)
    pretrained = read_pretrained(repository.pinned_name, architecture.catalog)
    with progress(f"checking the weights of {shown(repository.name)}"):
        files = _TensorFiles(repository, paths, pretrained.quantization)
        run_before_fork(lambda: _check_tensors(files, architecture, pretrained.is_wrapped))
    return paths[0].parent


def run_before_fork(compute: Callable[[], T]) -> T:
    """Use torch before the ranks start. Its OpenMP workers end with the thread that made them.

    A rank that is forked from a thread with such workers waits for them forever.
    """
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(compute).result()


class PretrainedWeights:
    """The parameters of the model in a folder that `fetch_weights` gave."""

    def __init__(self, folder: Path, catalog: Catalog | None = None) -> None:
        repository, pretrained = Repository(str(folder)), read_pretrained(str(folder), catalog)
        model = pretrained.architecture
        self._files = _TensorFiles(repository, _weight_files(repository), pretrained.quantization)
        self._tensors = model.map_tensors(self._files.tensors)

    def carried_tensors(self, trains_mtp: bool) -> bytes | None:
        """A safetensors file of what a run leaves alone, and its export must have again."""
        naming = Naming.found_in(names := self._files.tensors)
        carried = {
            name: self._files.unquantized(name)
            for name in names
            if naming.plain(name) is None or (name.startswith(MTP) and not trains_mtp)
        }
        return save(carried) if any(each.numel() for each in carried.values()) else None

    @torch.no_grad()
    def fill(self, pieces: Iterable[Piece]) -> None:
        """Fill the pieces that the model has a tensor for."""
        for piece in pieces:
            if (source := self._tensors.get(piece.name)) is None:
                continue
            for block in row_blocks(piece):
                region, keep = source.locate(block.box)
                values = self._files.read(source.tensor, region)
                values = values.T if source.transposed else values
                values = values if keep is None else values[keep]
                if values.shape != block.tensor.shape:  # a slice past the end is cut short
                    raise self._files.repository.error(f"{source.tensor} is too small", _MISMATCH)
                block.tensor.copy_(values)


class _Stored(NamedTuple):
    path: Path
    shape: tuple[int, ...]
    dtype: str


class _TensorFiles:
    """The tensors in a model's files, by their published names."""

    def __init__(
        self, repository: Repository, paths: list[Path], quantization: Quantization | None
    ) -> None:
        self.repository = repository
        self._stored: dict[str, _Stored] = {}
        for path in paths:
            with repository.open_tensors(path, "pt") as file:
                for name in file.keys():  # noqa: SIM118 (it is not a dict)
                    if name.endswith(_DERIVED):
                        continue
                    if name in self._stored:
                        problem = (
                            f"{name} is in both {self._stored[name].path.name} and {path.name}"
                        )
                        raise repository.error(problem, "Copy or download the model again.")
                    view = file.get_slice(name)
                    self._stored[name] = _Stored(path, tuple(view.get_shape()), view.get_dtype())
        # `tensors` has each quantized tensor once, under its plain name and shape.
        self.tensors, self._quantized = dict(self._stored), dict[str, Quantized]()
        if quantization:
            self._join_quantized(FORMATS[quantization.method](quantization.block))

    def _join_quantized(self, form: Quantized) -> None:
        for stored, (path, stored_shape, dtype) in self._stored.items():
            if not (meaning := form.meaning(stored, stored_shape, dtype)):
                continue
            name, shape = meaning
            for part, expected in form.parts(name, shape).items():
                self.require(part, *expected)
                del self.tensors[part]
            if name in self.tensors:
                raise self.repository.error(f"it has both {name} and {stored}", _MISMATCH)
            self.tensors[name], self._quantized[name] = _Stored(path, shape, "F32"), form

    def require(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...] = FLOATS) -> None:
        error = self.repository.error
        if not (found := self.tensors.get(name)):
            raise error(f"its weights lack {name}", _MISMATCH)
        if found.dtype not in dtypes:
            problem = f"{name} is quantized ({found.dtype}) in a way that its config does not state"
            raise error(problem, "Use the model's unquantized weights.")
        if found.shape != shape:
            raise error(
                f"{name} has the shape {found.shape}, but its config gives {shape}", _MISMATCH
            )

    def read(self, name: str, region: Index | None = None) -> Tensor:
        """A tensor or a part of it. If it is quantized, only that is dequantized, in fp32."""
        if region is None:
            region = tuple(slice(0, length) for length in self.tensors[name].shape)
        if form := self._quantized.get(name):
            return form.read(self._read_stored, name, region)
        return self._read_stored(name, region)

    def unquantized(self, name: str) -> Tensor:
        """A tensor as it is stored, or in bf16 if that is quantized."""
        values = self.read(name).contiguous()
        return values.bfloat16() if name in self._quantized else values

    def _read_stored(self, name: str, region: Index) -> Tensor:
        if name not in self._stored:
            raise self.repository.error(f"its weights lack {name}", _MISMATCH)
        # Opened for each read, so that its mapped pages are released.
        with self.repository.open_tensors(self._stored[name].path, "pt") as file:
            values: Tensor = file.get_slice(name)[region]
        return values


def _weight_files(repository: Repository) -> list[Path]:
    """The files that transformers reads: the single one, or else those that the index lists."""
    # A cache filled by another tool doesn't record which files are absent, so prefer what it holds.
    sharded = repository.is_at_hand(INDEX) and not repository.is_at_hand(SINGLE)
    single = None if sharded else repository.file(SINGLE)
    named = (repository.json(CONFIG) or {}).get("transformers_weights")
    if named not in (None, SINGLE if single else INDEX):
        raise repository.error(
            f"its {CONFIG} has transformers_weights, which points to {named}",
            f"In a local copy, remove that key, and make that file its {SINGLE} or {INDEX}.",
        )
    if single:
        return [single]
    index = repository.json(INDEX)
    if index is None:
        raise repository.error(
            f"it has neither {SINGLE} nor {INDEX}",
            "Pipeloom never loads pickle (.bin, .pt) files. If you trust them, convert them to "
            "safetensors with transformers' save_pretrained.",
        )
    weight_map = index.get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise repository.error(f"{INDEX} has no weight_map", "Repair that file.")
    names = sorted(set(map(str, weight_map.values())))
    for name in names:
        if Path(name).name != name or not name.endswith(".safetensors"):
            problem = f"{INDEX} lists {name!r}, which is no safetensors file in its folder"
            raise repository.error(problem, "Repair that file.")
    paths = dict(zip(names, repository.files(names), strict=True))
    if missing := [name for name, path in paths.items() if path is None]:
        raise repository.error(f"it lacks {_some(missing)}", "Copy or download the model again.")
    return [path for path in paths.values() if path]


def _check_tensors(files: _TensorFiles, model: Model, is_wrapped: bool) -> None:
    family, stored, error = model.catalog.family(model), files.tensors, files.repository.error
    tensors, naming = model.map_tensors(stored), Naming.found_in(stored)
    shapes = {source.tensor: source.shape for source in tensors.values()}
    embedding, head = tensors[EMBEDDING], naming.spell(family.published_name(HEAD))
    repeats_embedding = model.tie_embeddings and head in stored and head != embedding.tensor
    if repeats_embedding:
        shapes[head] = embedding.shape

    if missing := [name for name in shapes if name not in stored]:
        raise error(f"its weights lack {_some(missing)}", _MISMATCH)
    known = {*shapes, *map(naming.spell, family.tensor_copies(model))}
    known |= {name for name in stored if is_wrapped and naming.plain(name) is None}
    if extra := [name for name in stored if name not in known and all(stored[name].shape)]:
        raise error(f"its config has no place for {_some(extra)}", _MISMATCH)
    for name, shape in shapes.items():
        files.require(name, shape)
    if repeats_embedding and not torch.equal(files.read(embedding.tensor), files.read(head)):
        raise error(
            f"tie_word_embeddings is true, but {head} differs from {embedding.tensor}",
            "Set it to false in a local copy of config.json.",
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
