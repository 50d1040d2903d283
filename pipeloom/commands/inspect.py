"""`pipeloom inspect`: describes a checkpoint and checks every byte of it."""

import argparse
import math
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

from rich.filesize import decimal

from checkpoint.damage import DamagedCheckpoint
from checkpoint.folders import find_checkpoint
from checkpoint.manifest import CARRIED, Manifest, read_manifest
from conf.schema import RopeConfig
from conf.values import flatten
from model.parameters import parameters_in
from model.tuning import unpacked_name
from support.progress import progress
from support.text import shown, some

_PARALLEL_KEYS = ("pp", "dp", "cp", "tp", "ep", "shard", "schedule", "layout")
_RARE_KEYS = ("attention", "mlp", "freeze", "quantize", "head")


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(
        prog="pipeloom inspect",
        description="Describe and check a checkpoint. Exits with 1 if it is damaged or not finite.",
    )
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a step's folder, or a run's for its newest"
    )
    parser.add_argument("--step", metavar="best|N", help="that checkpoint of a run")
    options = parser.parse_args(arguments)
    folder = find_checkpoint(options.checkpoint, options.step)
    try:
        manifest = read_manifest(folder)
    except DamagedCheckpoint as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    for label, text in _describe(manifest).items():
        print(f"{label:<12}{shown(text)}", flush=True)
    errors, non_finite = _check(manifest)
    if errors:
        for fault in errors:
            print(f"error: {fault.splitlines()[0]}", file=sys.stderr)
        print(errors[-1].splitlines()[-1], file=sys.stderr)
        return 1
    print(f"{'checksums':<12}all good")
    if non_finite:
        print(
            f"error: weights are not finite: {some(non_finite)}\n"
            "The run had diverged by this step. Use an earlier one.",
            file=sys.stderr,
        )
    return int(bool(non_finite))


def _describe(manifest: Manifest) -> dict[str, str]:
    state, carried = manifest.state, manifest.kept.get(CARRIED)
    model = {k: v for k, v in state.architecture.to_dict().items() if _is_shown(k, v)}
    usual = asdict(RopeConfig())
    model |= {
        f"rope.{key}": value
        for key, value in model.pop("rope").items()
        if key in ("kind", "theta") or value != usual[key]
    }
    plugins = ", ".join(map(str, state.config.get("plugins", [])))
    parallel = state.config.get("parallel", {})
    size = decimal(sum(shard.size for shard in manifest.shards.values()))
    return {
        "checkpoint": str(manifest.folder),
        "format": f"version {manifest.format_version}, written by {manifest.written_by}",
        "run": str(state.run_id),
        "step": f"{state.step}, after {state.tokens:,} tokens",
        **({"began from": state.base.source} if state.base else {}),
        "model": _settings(flatten(model)),
        **({"plug-ins": plugins} if plugins else {}),
        "parameters": f"{sum(map(_parameters, manifest.shapes.items())):,}",
        "saved with": _settings({key: parallel[key] for key in _PARALLEL_KEYS if key in parallel}),
        "state": _kinds(manifest),
        "shards": f"{len(manifest.shards)}, {size} in all",
        **({"carried": f"{decimal(carried.size)} of untrained tensors"} if carried else {}),
        "tokenizer": ", ".join(manifest.tokenizer),
    }


def _parameters(tensor: tuple[str, tuple[int, ...]]) -> int:
    name, shape = tensor
    return parameters_in(math.prod(shape), "other" if unpacked_name(name) == name else "nf4")


def _is_shown(key: str, value: Any) -> bool:
    """Whether to print a model key. Rare settings are printed only where they are in use."""
    if key in ("moe", "lora"):
        return bool(value["experts" if key == "moe" else "rank"])
    is_rare = key in _RARE_KEYS or key.startswith("sliding_") or key.endswith("_bias")
    return not (is_rare and value in (None, False, [], "tokens"))


def _kinds(manifest: Manifest) -> str:
    counts = Counter(kind for kinds in manifest.kinds.values() for kind in kinds)
    tensors = len(manifest.shapes)
    return ", ".join(
        kind if count == tensors else f"{kind} (for {count:,} of {tensors:,} tensors)"
        for kind, count in counts.items()
    )


def _settings(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={value}" for key, value in values.items())


def _check(manifest: Manifest) -> tuple[list[str], list[str]]:
    """Return each file's first fault, and the names of the weights that are not finite."""
    # Imported late, because they import torch.
    from checkpoint.shards import ShardReader, check_index

    reader, errors = ShardReader(manifest), []
    checks: list[Callable[[], object]] = [partial(reader.check, name) for name in manifest.shards]
    checks += [partial(check_index, manifest), manifest.check_kept_files]
    with progress("checking", len(checks)) as meter:
        for check in checks:
            try:
                check()
            except DamagedCheckpoint as error:
                errors.append(str(error))
            meter.advance()
    # check_index reports a damaged header again, so drop the duplicates.
    return list(dict.fromkeys(errors)), sorted(reader.non_finite)
