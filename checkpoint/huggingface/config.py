"""Converts between a Hugging Face config.json and a model, through its family."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from checkpoint.huggingface.repository import ADAPTER_CONFIG, CONFIG, INDEX, SINGLE, Repository
from checkpoint.huggingface.wrapper import is_wrapped, text_config
from conf.values import flatten
from model.assembled import Model
from model.families import Catalog
from model.families.family import Family
from model.families.settings import Settings, Unsupported
from model.families.tensors import Naming
from support.errors import UserError

_ROPE = ("rope_theta", "rope_scaling", "rope_parameters")
# By `model_type`, how the names of transformers' sequence classifiers begin.
_CLASSIFIERS = {
    "llama": "Llama", "mistral": "Mistral", "ministral": "Ministral", "mixtral": "Mixtral",
    "qwen2": "Qwen2", "qwen2_moe": "Qwen2Moe", "qwen3": "Qwen3", "qwen3_moe": "Qwen3Moe",
    "qwen3_next": "Qwen3Next", "qwen3_5_text": "Qwen3_5Text", "gemma3_text": "Gemma3Text",
    "deepseek_v3": "DeepseekV3", "gpt_oss": "GptOss",
}  # fmt: skip


class Quantization(NamedTuple):
    method: str  # a key of `FORMATS` in quantized.py
    block: tuple[int, ...]  # how many values share a scale


@dataclass(frozen=True)
class Pretrained:
    architecture: Model
    max_positions: int
    quantization: Quantization | None = None
    is_wrapped: bool = False  # in a multimodal model


class ExportConfig(NamedTuple):
    """A model as an export describes it."""

    family: Family  # the model's family, or one of its `stand_ins` that computes the same
    config: dict[str, Any]
    notices: list[str]


def read_pretrained(name_or_folder: str, catalog: Catalog | None = None) -> Pretrained:
    """Fetches config.json, and for multi-token layers the tensors' names."""
    repository = Repository(str(name_or_folder))
    document = repository.json(CONFIG)
    if repository.has(ADAPTER_CONFIG):
        raise repository.error(
            f"it has an {ADAPTER_CONFIG}, so transformers would add a peft adapter to its weights",
            "Put the adapter's files in a folder of their own, and give that or the model.",
        )
    if document is None:
        raise repository.error(
            f"it has no {CONFIG}",
            "Give a Hugging Face model. To start from a Pipeloom checkpoint, set checkpoint.load.",
        )
    catalog = catalog or Catalog()
    by_type = catalog.by_model_type()
    if (kind := document.get("model_type")) not in list(by_type):
        raise repository.error(
            f"in its {CONFIG}, model_type is {kind!r}; supported are {', '.join(by_type)}",
            "Choose another model, or add its family with plugins=[...].",
        )
    family = by_type[document["model_type"]]
    try:
        pretrained = _parse(text_config(document, family), family, catalog)
    except Unsupported as error:
        raise repository.error(
            f"in its {CONFIG}, {error}",
            "Choose another model, or change that setting in a local copy of this one.",
        ) from error
    model = _as_stored(pretrained.architecture, repository)
    return replace(pretrained, architecture=model, is_wrapped=is_wrapped(document, family))


def _as_stored(model: Model, repository: Repository) -> Model:
    """Count the multi-token layers in the files: transformers drops them but keeps their count."""
    if not model.mtp_layers:
        return model
    listed = (repository.json(INDEX) or {}).get("weight_map")
    names: Collection[str] = listed if isinstance(listed, dict) else ()
    if not names and (single := repository.file(SINGLE)):
        with suppress(SafetensorError), safe_open(single, "np") as file:  # reported when fetched
            names = file.keys()
    family, naming = model.catalog.family(model), Naming.found_in(names)
    depths = range(min(model.mtp_layers, family.mtp_capacity))
    joins = (family.published_mtp_name(f"mtp.{depth}.proj.weight", model) for depth in depths)
    return replace(model, mtp_layers=sum(naming.spell(name) in names for name in joins))


def export_config(architecture: Model, max_positions: int) -> ExportConfig:
    """Raises a UserError if no class of transformers computes this model."""
    catalog = architecture.catalog
    own = catalog.family(architecture)
    refusals: list[str] = []
    for family in [own, *(catalog.families[name] for name in own.stand_ins)]:
        if family is not own and family.needs_experts != bool(architecture.moe.experts):
            continue
        try:
            config = _written(family, architecture, max_positions)
        except Unsupported as error:
            refusals.append(f"transformers' {next(iter(family.classes.values()))} {error}")
            continue
        notice = f"Written as a {config['architectures'][0]}, which computes the same"
        return ExportConfig(family, config, [f"{notice}: {refusal}." for refusal in refusals])
    raise UserError(
        f"this model cannot be exported: {', and '.join(refusals)}\n"
        "Its checkpoints still resume and evaluate. To export, train one without that."
    )


def merge_with_source(
    published: ExportConfig, source: dict[str, Any], model: Model
) -> ExportConfig:
    """Keep the model's original config.json, and overwrite only what has changed since."""
    family, ours, catalog = published.family, published.config, model.catalog
    before: dict[str, Any] = {}
    with suppress(Unsupported):  # fails for a stand-in family; then all our keys are written
        came = _parse(source, family, catalog)
        before = _written(family, came.architecture, came.max_positions)
    kept = {key: value for key, value in source.items() if key in ours or key not in before}
    # Readers differ in which spelling of RoPE they prefer, so none may be left stale.
    rope = {key: ours.get(key) for key in _ROPE if key in ours or key in source}
    # Images and videos need these, which on text change nothing.
    stated = Settings(source).group("rope_scaling") or Settings(source).group("rope_parameters")
    for_images = {key: value for key, value in stated.items() if key.startswith("mrope_")}
    rope |= {key: own | for_images for key, own in rope.items() if isinstance(own, dict)}
    if any(before.get(key) != ours.get(key) for key in _ROPE):
        kept.pop("original_max_position_embeddings", None)
    changed = {
        key: value for key, value in ours.items() if key not in before or value != before[key]
    }
    # Each version of transformers saves only its own spellings, and the others would be misread.
    absent = {key: ours[key] for key in ours if key not in source and not key.endswith("_token_id")}
    kind = (
        source["model_type"] if source.get("model_type") in family.variants else ours["model_type"]
    )
    kind = kind if model.head == "tokens" or kind in _CLASSIFIERS else ours["model_type"]
    config = (
        kept | absent | changed | rope | {"model_type": kind} | _class_keys(family, kind, model)
    )
    config.pop("quantization_config", None)
    if _parse(config, family, catalog).architecture.specs != _exported(model, family).specs:
        notice = f"Left out: the source's {CONFIG}, which would describe another model."
        return published._replace(notices=[*published.notices, notice])
    return published._replace(config=config)


def has_same_layers(config: dict[str, Any], model: Model) -> bool:
    """Whether a config.json gives this model's decoder layers."""
    with suppress(Unsupported):
        theirs = _parse(config, model.catalog.family(model), model.catalog).architecture
        return theirs.specs.layers == model.specs.layers
    return False


def _parse(document: dict[str, Any], family: Family, catalog: Catalog) -> Pretrained:
    config = family.settings(document)
    # The first Llama conversions spell the class in another letter case.
    classes = [[name] for name in family.classes.values()]
    is_reward = config.get("architectures") == [_classifier(str(config.get("model_type")))]
    if is_reward and len(config.group("id2label")) != 1:
        raise Unsupported("id2label has several labels, and a reward model has one")
    spelt = str(config.get("architectures")).lower()
    if not is_reward and spelt not in (str(name).lower() for name in classes):
        config.require("architectures", *classes)
    if config.get("configuration_files"):
        raise Unsupported("configuration_files is set, which Pipeloom does not support")
    architecture = Model.of(family.read(config), catalog)
    architecture = replace(architecture, head="score", mtp_layers=0) if is_reward else architecture
    positions = config.count("max_position_embeddings")
    return Pretrained(architecture, positions, _quantization(config))


def _quantization(config: Settings) -> Quantization | None:
    if not (stated := Settings(config.group("quantization_config"))):
        return None
    method, block = stated.get("quant_method"), stated.get("weight_block_size")
    if method == "mxfp4":
        return Quantization(method, (32,))
    is_pair = isinstance(block, list) and [type(n) is int and n > 0 for n in block] == [True, True]
    if method == "fp8" and is_pair:
        return Quantization(method, tuple(stated["weight_block_size"]))
    groups = Settings(stated.group("config_groups"))
    if (method, stated.get("format"), len(groups)) == ("compressed-tensors", "pack-quantized", 1):
        weights = Settings(Settings(groups.group(*groups)).group("weights"))
        required = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
        for key, value in required.items():
            weights.require(key, value)
        stated.require("transform_config", {})
        return Quantization("compressed-tensors", (weights.count("group_size"),))
    raise Unsupported(
        "quantization_config is set, and Pipeloom reads only block-scaled fp8, MXFP4 and "
        "compressed-tensors' packed int4"
    )


def _classifier(model_type: str) -> str:
    return f"{_CLASSIFIERS.get(model_type)}ForSequenceClassification"


def _class_keys(family: Family, model_type: str, model: Model) -> dict[str, Any]:
    if model.head == "tokens":
        return {"architectures": [family.classes[model_type]]}
    if model_type not in _CLASSIFIERS:
        raise Unsupported("has no sequence classifier beside it")
    labels = {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}
    return {"architectures": [_classifier(model_type)], **labels}


def _exported(model: Model, family: Family) -> Model:
    return replace(model.untuned, mtp_layers=min(model.mtp_layers, family.mtp_capacity))


def _written(family: Family, architecture: Model, max_positions: int) -> dict[str, Any]:
    """Write the config, and check that it reads back as the same specs, with no setting lost."""
    ours = _exported(architecture, family)
    config: dict[str, Any] = family.write(ours) | {"max_position_embeddings": max_positions}
    config = _class_keys(family, config["model_type"], ours) | config
    reader = architecture.catalog.by_model_type()[config["model_type"]]
    theirs = _parse(config, reader, architecture.catalog).architecture
    if theirs.specs != ours.specs:
        kept = flatten(theirs.to_dict()) | {"family": ours.family}
        given = {key: value for key, value in flatten(ours.to_dict()).items() if value is not None}
        lost = [f"model.{key}" for key, value in given.items() if value != kept.get(key, value)]
        if ours.moe.experts and not theirs.moe.experts:
            lost = ["experts"]
        raise Unsupported(f"has no place for {', '.join(lost) or 'a part of it'}")
    return config
