"""The checks and notices of `model.lora` and `model.freeze`."""

from conf.errors import UserError
from conf.messages import Notify
from conf.schema import Config, OptimConfig
from conf.values import with_keys
from model.architecture import Architecture
from model.parameters import model_parameters
from training.job.origin import Origin

_LORA_RATE = 3e-4


def complete_tuning(config: Config, model: Architecture, origin: Origin, notify: Notify) -> Config:
    if not model.lora.rank:
        for key in (key for key in ("alpha", "targets") if getattr(model.lora, key)):
            raise UserError(f"model.lora.{key} has no effect without LoRA\nSet model.lora.rank.")
    if not model.tuning.frozen:
        return config
    table = model_parameters(model)
    if not (trained := sum(spec.numel() for spec in table.values() if spec.spread.trains)):
        raise UserError("model.freeze leaves nothing to train\nFreeze less.")
    total = sum(spec.numel() for spec in table.values())
    notify(f"Training {trained:,} of {total:,} parameters ({trained / total:.2%}).")
    loaded = model_parameters(origin.architecture) if origin.architecture else {}
    untrained = [
        name
        for name, spec in table.items()
        if not (spec.spread.trains or (name in loaded and loaded[name].shape == spec.shape))
    ]
    if untrained:
        notify(f"Note that frozen weights keep their random start, such as {untrained[0]}.")
    if model.lora.rank and _has_no_rate(config):
        notify(f"LoRA's learning rate is {_LORA_RATE:g}, unless you set optim.lr.")
        return with_keys(config, {"optim.lr": _LORA_RATE})
    return config


def rate_notices(config: Config, origin: Origin) -> list[str]:
    notice = (
        f"The default optim.lr={OptimConfig.lr:g} suits fresh weights, and can ruin trained ones. "
        "Set optim.lr, or optim=finetune."
    )
    return [notice] if origin.kind == "pretrained" and _has_no_rate(config) else []


def _has_no_rate(config: Config) -> bool:
    return config.optim.lr == OptimConfig.lr and not config.states("optim.lr")
