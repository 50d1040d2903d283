"""`pipeloom export`: a checkpoint as a Hugging Face model folder."""

import argparse
import re
from pathlib import Path

from checkpoint.folders import find_checkpoint
from checkpoint.manifest import read_manifest, with_catalog
from support.errors import UserError
from support.progress import progress
from support.text import counted
from training.job.plugins import load_plugins

_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_UNITS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def main(arguments: list[str]) -> int:
    export_checkpoint(arguments)
    return 0


def export_checkpoint(arguments: list[str]) -> Path:
    options = _parser().parse_args(arguments)
    dtype, max_shard_bytes = _dtype(options.dtype), _size(options.max_shard_size)
    manifest = read_manifest(find_checkpoint(options.checkpoint, options.step))
    manifest = with_catalog(manifest, load_plugins(options.plugin).catalog, "--plugin FILE")
    out = Path(options.out).expanduser()

    # Imported only now, so that --help and mistakes don't wait for torch.
    import torch

    from checkpoint.huggingface.adapter import export_adapter
    from checkpoint.huggingface.export import export

    with progress("exporting", 1) as meter:
        if options.adapter:
            exported = export_adapter(manifest, out, getattr(torch, dtype))
        else:
            exported = export(manifest, out, getattr(torch, dtype), max_shard_bytes, meter.advance)
    files = counted(exported.weight_files, "file")
    print(f"Exported step {manifest.state.step} from {manifest.folder} to {out}")
    print(f"{exported.parameters:,} parameters as {dtype} in {files}, with config and tokenizer.")
    for notice in exported.notices:
        print(notice)
    return out


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="pipeloom export", description="Write a checkpoint as a Hugging Face model folder."
    )
    parser.add_argument(
        "checkpoint", metavar="CHECKPOINT", help="a step's folder, or a run's for its newest"
    )
    parser.add_argument("--step", metavar="best|N", help="that checkpoint of a run")
    parser.add_argument("out", metavar="OUT", help="a new or empty folder")
    parser.add_argument(
        "--adapter", action="store_true", help="write LoRA's adapter for peft; without: merge it"
    )
    parser.add_argument("--dtype", default="float32", help="float32 (default), bfloat16 or float16")
    parser.add_argument(
        "--max-shard-size", default="5GB", metavar="SIZE", help="of a weight file (default: 5GB)"
    )
    parser.add_argument(
        "--plugin", action="append", default=[], metavar="FILE", help="one that the model needs"
    )
    return parser


def _dtype(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    name = _DTYPES.get(name, name)
    if name not in _DTYPES.values():
        raise UserError(f"--dtype cannot be {text!r}\nChoose from {', '.join(_DTYPES.values())}.")
    return name


def _size(text: str) -> int:
    match = re.fullmatch(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?))?b?", text.strip().lower())
    if not match or not float(match[1]):
        raise UserError(f"--max-shard-size cannot be {text!r}\nGive a size such as 500MB or 2GiB.")
    return int(float(match[1]) * (1024 if match[3] else 1000) ** _UNITS[match[2] or ""])
