"""Between a Hugging Face config.json and an Architecture, by way of the model's family."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from checkpoint.huggingface.repository import CONFIG, Repository
from conf.errors import UserError
from model.architecture import Architecture
from model.families import Catalog, catalog_of
from model.families.family import Family
from model.families.settings import Settings, Unsupported

_ROPE = ("rope_theta", "rope_scaling", "rope_parameters")


@dataclass(frozen=True)
class Pretrained:
    architecture: Architecture
    max_positions: int
    notices: tuple[str, ...] = ()


class Published(NamedTuple):
    """A model as an export describes it."""

    family: Family  # its own, or a stand-in that computes the same
    config: dict[str, Any]
    notices: list[str]


def read_pretrained(
    name_or_folder: str, seq_len: int | None = None, catalog: Catalog | None = None
) -> Pretrained:
    """Fetches config.json only. No `seq_len` changes the result."""
    repository = Repository(str(name_or_folder))
    document = repository.json(CONFIG)
    if document is None:
        raise repository.error(
            f"it has no {CONFIG}",
            "Give a Hugging Face model. To start from a Pipeloom checkpoint, set checkpoint.load.",
        )
    families = (catalog or Catalog()).families.values()
    by_type = {kind: family for family in families for kind in family.classes}
    if (kind := document.get("model_type")) not in list(by_type):
        raise repository.error(
            f"in its {CONFIG}, model_type is {kind!r}; supported are {', '.join(by_type)}",
            "Choose another model, or add its family with plugins=[...].",
        )
    try:
        return _parse(document, by_type[document["model_type"]], catalog)
    except Unsupported as error:
        raise repository.error(
            f"in its {CONFIG}, {error}",
            "Choose another model, or change that setting in a local copy of this one.",
        ) from error


def publish(architecture: Architecture, max_positions: int) -> Published:
    """Raises a UserError if no class of transformers computes this model."""
    catalog = catalog_of(architecture)
    own = catalog.family(architecture)
    refusals: list[str] = []
    for family in [own, *([catalog.families[own.stand_in]] if own.stand_in else [])]:
        try:
            config = _written(family, architecture, max_positions)
        except Unsupported as error:
            refusals.append(f"transformers' {next(iter(family.classes.values()))} {error}")
            continue
        notice = f"Written as a {config['architectures'][0]}, which computes the same"
        return Published(family, config, [f"{notice}: {refusal}." for refusal in refusals])
    raise UserError(
        f"this model cannot be exported: {', and '.join(refusals)}\n"
        "Its checkpoints still resume and evaluate. To export, train one without that."
    )


def published_config(architecture: Architecture, max_positions: int) -> dict[str, Any]:
    return publish(architecture, max_positions).config


def over_source(published: Published, source: dict[str, Any], model: Architecture) -> Published:
    """With the config.json that the model came with, but for what has changed since."""
    family, ours, catalog = published.family, published.config, model.catalog
    before: dict[str, Any] = {}
    with suppress(Unsupported):  # as when a stand-in is written: then all of ours holds
        came = _parse(source, family, catalog)
        before = _written(family, came.architecture, came.max_positions)
    kept = {key: value for key, value in source.items() if key in ours or key not in before}
    # Readers differ in which spelling of RoPE they prefer, so none may be left stale.
    rope = {key: ours.get(key) for key in _ROPE if key in ours or key in source}
    if any(before.get(key) != ours.get(key) for key in _ROPE):
        kept.pop("original_max_position_embeddings", None)
    changed = {
        key: value for key, value in ours.items() if key not in before or value != before[key]
    }
    config = kept | changed | rope
    if _parse(config, family, catalog).architecture.specs != replace(model, mtp_layers=0).specs:
        notice = f"Left out: the source's {CONFIG}, which would describe another model."
        return published._replace(notices=[*published.notices, notice])
    return published._replace(config=config)


def _parse(document: dict[str, Any], family: Family, catalog: Catalog | None) -> Pretrained:
    config = Settings({**family.defaults, **document})
    # The first Llama conversions spell the class in another letter case.
    classes = [[name] for name in family.classes.values()]
    if str(config.get("architectures")).lower() not in (str(name).lower() for name in classes):
        config.require("architectures", *classes)
    for key in ("quantization_config", "per_layer_config"):
        if config.get(key):
            raise Unsupported(f"{key} is set, which Pipeloom does not support")
    architecture = replace(family.read(config), catalog=catalog)
    return Pretrained(architecture, config.count("max_position_embeddings"))


def _written(family: Family, architecture: Architecture, max_positions: int) -> dict[str, Any]:
    """Read back, the config must give the same specs, or some setting would be lost on the way."""
    ours = replace(architecture, mtp_layers=0)
    config: dict[str, Any] = family.write(ours) | {"max_position_embeddings": max_positions}
    config = {"architectures": [family.classes[config["model_type"]]], **config}
    theirs = _parse(config, family, architecture.catalog).architecture
    if theirs.specs != ours.specs:
        kept = theirs.to_dict() | {"family": ours.family}
        lost = [f"model.{key}" for key, value in ours.to_dict().items() if value != kept[key]]
        raise Unsupported(f"has no place for {', '.join(lost) or 'a part of it'}")
    return config
