"""A published model's weights: fetched and checked once, then read in slices by each rank."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from checkpoint.huggingface import fp8
from checkpoint.huggingface.config import read_pretrained
from checkpoint.huggingface.repository import INDEX, SINGLE, Repository
from checkpoint.manifest import contains, tensor_shapes
from conf.messages import shown
from conf.progress import progress
from model.architecture import Architecture
from model.families import Catalog, catalog_of
from model.families.published_mtp import mtp_copies
from model.parameters import EMBEDDING
from model.pieces import Piece

_HEAD = "lm_head.weight"
_FLOATS = ("F64", "F32", "F16", "BF16")
_DERIVED = "rotary_emb.inv_freq"  # old files store it, and transformers too computes it anew
_MISMATCH = "Use weights and a config.json that belong together."


class _Stored(NamedTuple):
    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str


def fetch_weights(name_or_folder: str, architecture: Architecture) -> Path:
    """A local folder whose safetensors files hold exactly this architecture's tensors."""
    repository = Repository(str(name_or_folder))
    paths = _weight_files(repository)
    with progress(f"checking the weights of {shown(repository.name)}"):
        _check_weights(repository, paths, architecture)
    return paths[0].parent


def _check_weights(repository: Repository, paths: list[Path], architecture: Architecture) -> None:
    stored, family = _list_tensors(repository, paths), catalog_of(architecture).family(architecture)
    ours = tensor_shapes(architecture)
    shapes = {theirs: ours[name] for name, theirs in family.published_names(architecture).items()}
    embedding, head = family.published_name(EMBEDDING), family.published_name(_HEAD)
    if head in stored and architecture.tie_embeddings:
        shapes[head] = shapes[embedding]
        stored.setdefault(embedding, stored[head])
    for copy in mtp_copies(architecture):
        stored.pop(copy, None)
    if block := read_pretrained(repository.pinned_name, catalog=architecture.catalog).fp8_block:
        for name in [name for name in shapes if name in stored and stored[name].dtype == fp8.FP8]:
            shapes[name + fp8.SCALES] = fp8.scales_shape(shapes[name], block)
    _check_tensors(repository, stored, shapes)
    if head in stored and architecture.tie_embeddings:
        _check_tied(repository, stored[embedding], stored[head])


@torch.no_grad()
def import_weights(folder: Path, pieces: Iterable[Piece], catalog: Catalog | None = None) -> None:
    """Fill all pieces that the model has a tensor for, from a folder that fetch_weights gave."""
    repository, pretrained = Repository(str(folder)), read_pretrained(str(folder), catalog=catalog)
    stored = _list_tensors(repository, _weight_files(repository))
    family = catalog_of(pretrained.architecture).family(pretrained.architecture)
    names = family.published_names(pretrained.architecture)
    if head := stored.get(family.published_name(_HEAD)):  # tied weights may have either name
        stored.setdefault(names[EMBEDDING], head)
    for piece in pieces:
        if piece.name not in names or not piece.tensor.numel():
            continue
        tensor = stored.get(names[piece.name])
        if tensor is None or not contains(tensor.shape, piece.box):  # get_slice would clamp
            raise repository.error(f"{names[piece.name]} is missing or too small", _MISMATCH)
        ranges = tuple(slice(at, at + size) for at, size in zip(*piece.box, strict=True))
        # Opened for each piece, so that its mapped pages are released.
        with _opened(repository, tensor.path) as file:
            piece.tensor.copy_(file.get_slice(tensor.key)[ranges])
        if tensor.dtype == fp8.FP8:
            scales = stored[tensor.key + fp8.SCALES]
            with _opened(repository, scales.path) as file:
                values = file.get_tensor(scales.key)
                fp8.scale(piece.tensor, piece.offsets, values, pretrained.fp8_block)


def _weight_files(repository: Repository) -> list[Path]:
    # A cache filled by another tool doesn't record which files are absent, so prefer what it holds.
    sharded = repository.is_at_hand(INDEX) and not repository.is_at_hand(SINGLE)
    if not sharded and (single := repository.file(SINGLE)):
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


@contextmanager
def _opened(repository: Repository, path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise repository.error(
            f"{path.name} is not a readable safetensors file ({error})",
            "Copy or download it again. In a git clone, run `git lfs pull`.",
        ) from error


def _list_tensors(repository: Repository, paths: list[Path]) -> dict[str, _Stored]:
    stored: dict[str, _Stored] = {}
    for path in paths:
        with _opened(repository, path) as file:
            for key in file.keys():  # noqa: SIM118 (it is not a dict)
                if key.endswith(_DERIVED):
                    continue
                if key in stored:
                    problem = f"{key} is in both {stored[key].path.name} and {path.name}"
                    raise repository.error(problem, "Copy or download the model again.")
                view = file.get_slice(key)
                stored[key] = _Stored(path, key, tuple(view.get_shape()), view.get_dtype())
    return stored


def _check_tensors(
    repository: Repository, stored: dict[str, _Stored], shapes: dict[str, tuple[int, ...]]
) -> None:
    if missing := [name for name in shapes if name not in stored]:
        raise repository.error(f"its weights lack {_some(missing)}", _MISMATCH)
    if extra := [name for name in stored if name not in shapes and all(stored[name].shape)]:
        raise repository.error(f"its config has no place for {_some(extra)}", _MISMATCH)
    for name, shape in shapes.items():
        if stored[name].dtype not in _FLOATS and name + fp8.SCALES not in shapes:
            problem = f"{name} is quantized ({stored[name].dtype})"
            raise repository.error(problem, "Use the model's unquantized weights.")
        if stored[name].shape != shape:
            problem = f"{name} has the shape {stored[name].shape}, but its config gives {shape}"
            raise repository.error(problem, _MISMATCH)


def _check_tied(repository: Repository, embedding: _Stored, head: _Stored) -> None:
    with _opened(repository, embedding.path) as one, _opened(repository, head.path) as other:
        same = torch.equal(one.get_tensor(embedding.key), other.get_tensor(head.key))
    if not same:
        raise repository.error(
            f"tie_word_embeddings is true, but {head.key} differs from {embedding.key}",
            "Set it to false in a local copy of config.json.",
        )


def _some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else "")
