"""Joins a checkpoint's slices into a folder that transformers loads, a block of rows at a time."""

import json
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from checkpoint.huggingface import carried
from checkpoint.huggingface.config import ExportConfig, export_config, merge_with_source
from checkpoint.huggingface.destination import write_folder
from checkpoint.huggingface.repository import CONFIG, INDEX
from checkpoint.huggingface.tensors import MergedWeights, dtype_name, published_parts
from checkpoint.huggingface.wrapper import wrapped
from checkpoint.manifest import CARRIED, TOKENIZER, Manifest
from checkpoint.shards import ShardReader
from checkpoint.tensor_file import bytes_of, encode_header
from data.tokenizing.tokenizer import tokenizer_from
from data.tokenizing.tokenizer_files import DEFINITION, Files, as_json
from model.assembled import model_parameters
from model.balance import BIAS
from model.families.family import Family
from model.families.tensors import MTP, Naming, Shapes
from support.errors import UserError
from support.text import counted


@dataclass(frozen=True)
class Exported:
    parameters: int
    weight_files: int
    notices: list[str]


def export(
    manifest: Manifest,
    out: Path,
    dtype: torch.dtype,
    max_shard_bytes: int,
    progress: Callable[[float], None] = lambda share: None,
) -> Exported:
    """Write into `out`, which must be new or empty. `progress` gets each block's share."""
    architecture = manifest.state.architecture
    weights = MergedWeights(architecture, ShardReader(manifest).fill)
    untrained = _carried_tensors(manifest)
    carries_mtp = any(name.startswith(MTP) for name in untrained)
    (family, config, notices), settings = export_settings(manifest, dtype, carries_mtp)
    wrapper = family.wrappers.get(config["model_type"])
    naming = Naming(wrapper.prefix) if wrapper else Naming()
    _check_biases(weights, manifest.shapes, family)
    parts = published_parts(architecture, family, naming)
    shapes = {part.tensor: part.shape for own in parts.values() for part in own.values()}
    exact = {
        name for name, spec in model_parameters(architecture).items() if spec.published_in_fp32
    }
    dtypes = {name: dtype if exact.isdisjoint(parts[name]) else torch.float32 for name in shapes}
    for name, tensor in untrained.items():
        shapes[name], dtypes[name] = tuple(tensor.shape), tensor.dtype
    parameters = sum(map(math.prod, shapes.values()))
    size = sum(math.prod(shape) * dtypes[name].itemsize for name, shape in shapes.items())
    shards = _plan_shards(shapes, dtypes, max_shard_bytes)
    index = {
        "metadata": {"total_parameters": parameters, "total_size": size},
        "weight_map": {name: file for file in shards for name in shards[file]},
    }

    def contents(shard: Shapes) -> Iterator[bytes | memoryview]:
        # Wider dtypes come first, so that each tensor starts at a multiple of its element size.
        shard = dict(sorted(shard.items(), key=lambda item: -dtypes[item[0]].itemsize))
        yield encode_header(shard, dtype, dtypes)
        for name in shard:
            is_trained = name in parts
            for block in (
                weights.published(parts[name], dtypes[name]) if is_trained else [untrained[name]]
            ):
                yield bytes_of(block)
                progress(block.numel() / parameters)

    files = {name: [content] for name, content in {**settings, INDEX: as_json(index)}.items()}
    write_folder(
        out, {**{name: contents(shard) for name, shard in shards.items()}, **files}, CONFIG
    )
    if DEFINITION in settings:
        notices += family.export_notices(settings[DEFINITION])
    if (count := architecture.mtp_layers - family.mtp_capacity) > 0:
        notices.append(
            f"Left out: {counted(count, 'multi-token layer')}, which transformers has no place "
            "for. Next-token logits do not depend on them."
        )
    if weights.rounded_back:
        notices.append(
            f"Rounding to {dtype_name(dtype)} undid LoRA's change to {weights.rounded_back:,} of "
            f"{weights.changed:,} weights ({weights.rounded_back / weights.changed:.0%}). "
            "--adapter loses nothing, and neither does --dtype float32."
        )
    return Exported(parameters, len(shards), notices)


def _carried_tensors(manifest: Manifest) -> dict[str, torch.Tensor]:
    """They are mapped, and not read. A run's own multi-token layer replaces its source's."""
    if manifest.state.architecture.head == "score" or not (path := manifest.kept_file(CARRIED)):
        return {}
    trains_mtp = manifest.state.architecture.mtp_layers > 0
    with safe_open(path, "pt") as file:
        names = [name for name in file.offset_keys() if not (trains_mtp and name.startswith(MTP))]
        return {name: file.get_tensor(name) for name in names}


def _check_biases(weights: MergedWeights, shapes: Shapes, family: Family) -> None:
    for name in (name for name in shapes if name.endswith(BIAS) and name.startswith("layers.")):
        if not family.publishes_router_bias and weights.whole(name).any():
            raise UserError(
                f"this model cannot be exported: model.moe.bias_rate has moved {name}, and "
                f"transformers' {next(iter(family.classes.values()))} has no such bias\n"
                "Its checkpoints still resume and evaluate. To export, train one without that."
            )


def _plan_shards(
    shapes: Shapes, dtypes: dict[str, torch.dtype], max_bytes: int
) -> dict[str, Shapes]:
    """A tensor over the limit gets a file of its own."""
    shards: list[Shapes] = []
    room = 0
    for name, shape in shapes.items():
        if (size := math.prod(shape) * dtypes[name].itemsize) > room:
            shards.append({})
            room = max_bytes
        shards[-1][name] = shape
        room -= size
    return {
        f"model-{number:05d}-of-{len(shards):05d}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }


def export_settings(
    manifest: Manifest, dtype: torch.dtype, carries_mtp: bool = False
) -> tuple[ExportConfig, Files]:
    """All files but the weights and their index."""
    architecture, files = manifest.state.architecture, manifest.tokenizer_files()
    architecture = replace(architecture, mtp_layers=1) if carries_mtp else architecture
    context = came_with = manifest.state.config["model"]["max_positions"]
    published = export_config(architecture, context)
    rules = json.loads(files.pop(carried.DATA_RULES, b"{}"))
    own: dict[str, Any] = dict.fromkeys(["dtype", "torch_dtype"], dtype_name(dtype))
    source = json.loads(files.pop(carried.SOURCE_CONFIG, b"{}"))
    wrapper = json.loads(files.pop(carried.SOURCE_WRAPPER, b"{}"))
    tokenizer = tokenizer_from(files, str(manifest.folder / TOKENIZER))
    files |= tokenizer.files()  # the stored files may name a class that gives other ids
    if source:
        published = merge_with_source(published, source, architecture)
        came_with = published.family.settings(source).count("max_position_embeddings")
    elif rules.get(carried.FOREIGN_IDS):  # the data's real tokenizer is unknown, so export none
        files, own = {}, own | dict.fromkeys(["bos_token_id", "eos_token_id"])
    else:
        # Always write the id, because transformers' default would be wrong.
        own["bos_token_id"] = tokenizer.named_ids.get("bos_token")
        own["eos_token_id"] = carried.one_or_all(carried.stop_ids(tokenizer))
    if architecture.head == "score":  # of the text model alone, which generates nothing
        own["pad_token_id"], wrapper = carried.padding_id(tokenizer), {}
        files.pop(carried.GENERATION, None)
    files[CONFIG] = as_json(published.config | own)
    files = carried.with_context(files, came_with, context)
    if wrapper:
        config = wrapped(json.loads(files[CONFIG]), wrapper, published.family)
        published, files[CONFIG] = published._replace(config=config), as_json(config)
    return published, files
