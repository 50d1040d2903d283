"""Brings the manifests of earlier releases into today's form. They must always open."""

import itertools
from typing import Any

from checkpoint.base import Base
from checkpoint.damage import checksum
from checkpoint.index import build_index
from checkpoint.slices import Slice, contains, count_chunks
from model.parameters import Box

_VERSION_1_KINDS = ("weight", "exp_avg", "exp_avg_sq")  # every tensor has all three


def upgrade(document: dict[str, Any]) -> dict[str, Any]:
    """Raises as a parser would, if the document is malformed."""
    if document["format_version"] == 1:
        document = document | _index_from_listed_slices(document)
    if "base" not in document:
        base = _base_from_config(document["state"]["config"])
        document = document | {"base": base and vars(base)}
    config = {"objective": {"kind": "lm"}} | document["state"]["config"]
    config["optim"] = {"kind": "adamw"} | config.get("optim", {})
    if isinstance((train := config.get("train", {})).get("compile"), bool):
        config["train"] = train | {"compile": str(train["compile"]).lower()}
    return document | {"state": document["state"] | {"config": config}}


def _base_from_config(config: dict[str, Any]) -> Base | None:
    """Only the run's settings tell its base, so it has no fingerprint."""
    loading, name = config.get("checkpoint", {}), config.get("model", {}).get("init_from")
    if loading.get("load") and (name or loading.get("weights_only")):
        return Base(loading["load"], is_checkpoint=True)
    return Base.named(name) if name else None


def _index_from_listed_slices(document: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no index and no checksum tables: its manifest lists each file's slices."""
    shapes = {name: tuple(shape) for name, shape in document["shapes"].items()}
    by_rank: dict[int, list[Slice]] = {}
    listed: dict[str, dict[str, Any]] = {}
    for file, shard in document["shards"].items():
        parts = by_rank[int(file.removeprefix("rank_").removesuffix(".safetensors"))] = []
        listed[file] = {}
        for key, entry in shard["slices"].items():
            box = Box(tuple(entry["offsets"]), tuple(entry["shape"]))
            part = Slice(entry["kind"], entry["name"], box)
            if part.kind not in _VERSION_1_KINDS or part.name not in shapes:
                raise ValueError(f"{key} in {file} belongs to no tensor of the model")
            if not contains(shapes[part.name], box):
                raise ValueError(f"{key} in {file} has a shape or offsets outside its tensor")
            if len(entry["checksums"]) != count_chunks(box.shape, document["chunk_bytes"]):
                raise ValueError(f"{key} in {file} has the wrong number of checksums for its shape")
            parts.append(part)
            listed[file][part.key] = box.shape, entry["checksums"]
    content, roots = build_index(sorted(by_rank.items()), shapes)
    for name, kind in itertools.product(shapes, _VERSION_1_KINDS):
        if kind not in roots[name]:
            raise ValueError(f"{name} has no {kind}")
    index = {"size": len(content), "checksum": checksum(content), "content": content}
    return {"index": index, "kinds": roots, "listed": listed}
