"""LoRA's adapter alone, to peft's files and from them."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import save

from checkpoint.base import Base
from checkpoint.huggingface.carried import SOURCE_CONFIG, SOURCE_WRAPPER
from checkpoint.huggingface.config import has_same_layers
from checkpoint.huggingface.destination import write_folder
from checkpoint.huggingface.export import Exported, export_settings
from checkpoint.huggingface.peft_format import (
    PREFIX,
    WEIGHTS,
    PeftAdapter,
    adapter_places,
    adapter_targets,
    module_of,
)
from checkpoint.huggingface.repository import ADAPTER_CONFIG, CONFIG
from checkpoint.huggingface.tensors import MergedWeights
from checkpoint.huggingface.wrapper import is_wrapped
from checkpoint.manifest import Manifest
from checkpoint.shards import ShardReader
from data.tokenizing.tokenizer_files import as_json
from model.families.tensors import Naming
from model.parameters import SCORE
from model.pieces import Piece
from model.tuning import token_delta_name, without_down
from support.errors import UserError
from support.text import shown


def import_adapter(
    adapter: PeftAdapter, pieces: Iterable[Piece], fill_base: Callable[[list[Piece]], None]
) -> None:
    """Fill the pieces that the adapter has. `fill_base` gives the rows that token rows replace."""
    model = adapter.model
    under = {token_delta_name(name): name for name in model.tuning.with_tokens}
    with safe_open(adapter.file, "pt") as file:
        for name, offsets, tensor in (piece for piece in pieces if piece.name in adapter.places):
            place = adapter.places[name]
            values = file.get_tensor(place.tensor)[list(place.rows), place.columns].float()
            if name in under:
                rows = zip(model.tuning.tokens, base := torch.empty_like(values), strict=True)
                fill_base([Piece(under[name], (token, 0), row[None]) for token, row in rows])
                values -= base
            (top, left), (height, width) = offsets, tensor.shape
            own = values[top : top + height, left : left + width]
            tensor[: len(own)].copy_(own)  # the rows of tokens that this run adds come last


def export_adapter(manifest: Manifest, out: Path, dtype: torch.dtype) -> Exported:
    model, keys = manifest.state.architecture, manifest.state.config
    if not model.lora.rank:
        raise UserError(
            f"{shown(manifest.folder)} was trained without LoRA\nExport it without --adapter."
        )
    base = _published_base(manifest)
    (family, published, notices), files = export_settings(manifest, dtype)
    own_config = files.pop(CONFIG)  # or transformers would take the folder for a whole model
    # peft goes by the modules of the class that is loaded, and all multimodal ones agree on those.
    naming = Naming("model.language_model.") if is_wrapped(published, family) else Naming()
    if model.mtp_layers:
        notices.append("Left out: what the multi-token layers learnt, which peft has no place for.")
    if model.quantize:
        notices.append(
            "It was trained on the base in NF4. For the same logits, load that with bitsandbytes' "
            "nf4 and no double quantization, or use the merged export."
        )
    tuning = model.tuning
    if not tuning.gate_up_rank and without_down(
        map(model.all_parameters.__getitem__, tuning.adapted)
    ):
        notices.append("With transformers 5, peft drops these experts' adapters. Merge instead.")
    tensors, weights = MergedWeights(model, ShardReader(manifest).fill), dict[str, torch.Tensor]()
    # Token rows are whole rows, which rounding would set back to the base's.
    rows = {token_delta_name(n): tensors.rows(n, tuning.tokens) for n in tuning.with_tokens}
    for name, place in adapter_places(model, family, naming).items():
        values = rows[name] if name in rows else tensors.whole(name, dtype)
        if place.tensor not in weights:
            weights[place.tensor] = values.new_empty(place.shape)
        weights[place.tensor][list(place.rows), place.columns] = values
    order = list(dict.fromkeys(model.lora.tokens or ()))
    tokens = {module_of(name, family, naming): order for name in sorted(tuning.with_tokens)}
    if not base:
        notices.append(
            "The adapter names no base, as the run began from no published model. "
            "If it began from a checkpoint, export that, and load the adapter onto it."
        )
    if tokens or keys["data"].get("chat_template"):
        notices.append(
            "peft takes the stop tokens from the base model. For those of the run's chat template, "
            "load the adapter's generation_config.json too."
        )
    config: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base and base.name,
        "revision": base and base.revision,
        "r": tuning.rank,
        "lora_alpha": tuning.scale * tuning.rank,
        **adapter_targets(model, family, naming),
    }
    if model.head == "score":
        config |= {"task_type": "SEQ_CLS", "modules_to_save": ["score"]}
        weights[PREFIX + SCORE] = tensors.whole(SCORE, dtype)
        padding = json.loads(own_config)["pad_token_id"]
        notices.append(f"Load its base with num_labels=1 and pad_token_id={padding}.")
    if tokens:
        config["trainable_token_indices"] = tokens
    files |= {WEIGHTS: save(weights, {"format": "pt"}), ADAPTER_CONFIG: as_json(config)}
    write_folder(out, {name: [content] for name, content in files.items()}, ADAPTER_CONFIG)
    return Exported(sum(weight.numel() for weight in weights.values()), 1, notices)


def _published_base(manifest: Manifest) -> Base | None:
    """The model that peft will load under the adapter, which must be the one that was trained."""
    base = manifest.state.base
    if base is None or base.is_checkpoint:
        return None
    if base.is_replaced():
        raise UserError(
            f"{shown(base.name)} no longer holds the weights that this adapter was trained on\n"
            "Put those back, or export without --adapter: the checkpoint has its own copy."
        )
    files = manifest.tokenizer_files()
    if manifest.state.architecture.head == "score" and SOURCE_WRAPPER in files:
        raise UserError(
            f"{shown(base.name)} is multimodal, and this reward model is its text model alone\n"
            "Export it without --adapter."
        )
    config = files.get(SOURCE_CONFIG)
    if config and not has_same_layers(json.loads(config), manifest.state.architecture):
        raise UserError(
            f"the run changed RoPE, but peft would use that of {shown(base.name)}\n"
            "Export it without --adapter."
        )
    return base
