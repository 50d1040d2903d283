"""Finds the stored slices that a rank needs, and makes sure that they leave no gap."""

from collections import defaultdict
from collections.abc import Sequence

from checkpoint.damage import damaged, parsing
from checkpoint.index import INDEX, PagedIndex
from checkpoint.manifest import Manifest
from checkpoint.rank_file import StoredSlice, open_rank_file
from checkpoint.slices import Place, Slice, check_cover, contains, overlap, whole_box
from conf.errors import UserError
from conf.messages import shown

Located = dict[str, dict[Slice, list[int]]]


def locate(manifest: Manifest, wanted: Sequence[Slice]) -> Located:
    """By file, the slices to read, each with the positions in `wanted` of those it overlaps."""
    kinds = manifest.kinds
    for part in wanted:
        _require_tensor(manifest, part)
        _require_kind(manifest, part, kinds[part.name])
    located: Located = defaultdict(lambda: defaultdict(list))
    for number, places in enumerate(manifest.index.find(wanted)):
        part = wanted[number]
        with parsing(manifest.folder, INDEX):
            _check_places(manifest, part, places)
        for place in places:
            located[place.file][part._replace(box=place.box)].append(number)
    return located


def stored_slice(
    manifest: Manifest, file: str, slices: dict[str, StoredSlice], part: Slice
) -> StoredSlice:
    """The slice `part` among a file's `slices`. It is damage if the file and index disagree."""
    stored = slices.get(part.key)
    if not stored or stored.shape != part.box.shape:
        raise damaged(manifest.folder, f"{file} and {INDEX} disagree on {part.key}")
    return stored


def check_index(manifest: Manifest) -> None:
    """Verify all of the index: its bytes, that it covers every tensor, and that the files agree."""
    if not isinstance(manifest.index, PagedIndex):
        return  # version 1's index is in the manifest, and was checked with it
    manifest.index.verify()
    everything = [
        Slice(kind, name, whole_box(manifest.shapes[name]))
        for name, kinds in manifest.kinds.items()
        for kind in kinds
    ]
    for file, parts in locate(manifest, everything).items():
        with open_rank_file(manifest, file) as (_, slices):
            for part in parts:
                stored_slice(manifest, file, slices, part)


def _require_tensor(manifest: Manifest, part: Slice) -> None:
    shape = manifest.shapes.get(part.name)
    if shape is None or not contains(shape, part.box):
        raise UserError(
            f"the checkpoint {manifest.folder} holds another model: its {part.kind} "
            f"{part.name} is {'missing' if shape is None else f'only {shape}'}\n"
            "Use the model settings that `pipeloom inspect` shows for it."
        )


def _require_kind(manifest: Manifest, part: Slice, kinds: tuple[str, ...]) -> None:
    if part.kind not in kinds:
        raise UserError(
            f"the checkpoint {manifest.folder} has no {part.kind} for {part.name}, only "
            f"{shown(', '.join(kinds))}: it was saved with that tensor frozen, or by another "
            "optimizer\nTo start from its weights, give it as checkpoint.load with "
            "checkpoint.weights_only=true and a new run.dir."
        )


def _check_places(manifest: Manifest, part: Slice, places: list[Place]) -> None:
    for box, file in places:
        if file not in manifest.shards:
            raise ValueError(f"it names {file}, which the manifest does not")
        if not contains(manifest.shapes[part.name], box):
            raise ValueError(f"a slice of {part.kind} {part.name} lies outside its tensor")
    check_cover(part, filter(None, (overlap(place.box, part.box) for place in places)))
