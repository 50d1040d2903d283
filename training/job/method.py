"""From the keys and the data to what a job minimizes, and with which optimizer."""

from collections.abc import Mapping
from dataclasses import asdict, fields, replace
from typing import Any

from checkpoint.huggingface.carried import padding_id
from checkpoint.huggingface.repository import Repository
from conf.schema import Config, ObjectiveConfig, OptimConfig, SetBy
from conf.values import with_keys
from model.assembled import Model
from model.families import Catalog
from model.objectives.distill import Distill
from model.objectives.objective import Objective
from model.objectives.reward import Reward
from parallel.optimizers.optimizer import MatrixOptimizer, Optimizer
from support.errors import UserError
from support.log import log
from support.text import shown
from training.job.data import Purpose, has_pairs, job_tokenizer, published_tokenizer
from training.job.origin import Origin, from_pretrained

Kinds = Mapping[str, type[Objective]]


def choose_objective(config: Config, origin: Origin, kinds: Kinds) -> Config:
    """Settle `objective.kind`, and the `model` keys that follow from it."""
    kind, before = config.objective.kind, _kind_so_far(config, origin)
    if kind == "auto":
        kind = before or _kind_for(config, origin)
    if kind not in kinds:
        raise UserError(
            f"objective.kind={shown(kind)} is not known\nChoose from auto, {', '.join(kinds)}. "
            "For others, name their file in plugins=[...]."
        )
    # Only a new run can change what its optimizer's state and its validations mean.
    if before not in (None, kind) and (origin.kind == "resume" or kinds[kind].reads_pairs):
        raise UserError(
            f"{origin.name} was trained with objective.kind={before}, and this job has {kind}\n"
            "Give it as checkpoint.load with checkpoint.weights_only=true, in a new run.dir."
        )
    head = kinds[kind].head
    if config.model.head not in (None, head):
        raise UserError(f"objective.kind={kind} needs model.head={head}\nRemove model.head.")
    keys: dict[str, Any] = {"objective.kind": kind, "model.head": head}
    if head == "score" and not config.states("model.mtp_layers"):
        keys["model.mtp_layers"] = 0
    # A plug-in may have its own default for a key, such as its beta.
    own, usual = vars(kinds[kind]()), vars(ObjectiveConfig())
    defaults = {f"objective.{k}": own[k] for k in usual if own.get(k, usual[k]) != usual[k]}
    defaults |= {"model.mtp_loss_weight": 0.0} if kinds[kind].reads_pairs else {}
    defaults |= {"objective.beta": 2.0} if config.objective.loss == "simpo" else {}
    return with_keys(config.merged(defaults, SetBy.JOB), keys)


def _kind_so_far(config: Config, origin: Origin) -> str | None:
    """That of the run that goes on. One that only `pipeloom.load` has trained has none."""
    if not ((state := origin.goes_on_from(config)) and state.data):
        return None
    kind: str = state.config["objective"]["kind"]
    return kind


def _kind_for(config: Config, origin: Origin) -> str:
    if config.objective.teacher:
        return "distill"
    if config.model.head == "score" or (
        origin.architecture and origin.architecture.head == "score"
    ):
        return "reward"
    return "dpo" if has_pairs(config.data) else "lm"


def open_teacher(config: Config, catalog: Catalog) -> tuple[Config, Origin | None]:
    """A Hub's teacher is pinned to its commit, so that a resume has the same."""
    if config.objective.kind != "distill":
        return config, None
    if not (name := config.objective.teacher):
        raise UserError("objective.kind=distill needs a teacher\nSet objective.teacher.")
    teacher = from_pretrained(name, catalog)
    return with_keys(config, {"objective.teacher": Repository(name).pinned_name}), teacher


def build_objective(
    config: Config, origin: Origin, teacher: Origin | None, kinds: Kinds
) -> Objective:
    """`config` must have been through `choose_objective` and `settle_model`."""
    given, kind = asdict(config.objective), kinds[config.objective.kind]
    named, usual = f"objective.kind={given.pop('kind')}", asdict(ObjectiveConfig())
    own = {field.name for field in fields(kind)} - {field.name for field in fields(Objective)}
    options = given.pop("options")
    idle = [f"objective.{key}" for key in given if key not in own and given[key] != usual[key]]
    idle += [f"objective.options.{key}" for key in options if key not in own - given.keys()]
    idle += ["optim.z_loss"] if config.optim.z_loss and kind not in (kinds["lm"], Distill) else []
    if idle:
        raise UserError(f"{shown(idle[0])} has no effect with {named}\nRemove it.")
    if kind.head == "score" and config.model.mtp_layers:
        raise UserError(f"with {named}, there is no head for multi-token layers\nRemove them.")
    values = {key: given[key] for key in own & given.keys()}
    if teacher:
        values |= _of_teacher(config, origin, teacher)
    if issubclass(kind, Reward):
        values["pad_id"] = padding_id(job_tokenizer(config, origin))
    return kind(config.model.mtp_loss_weight, config.optim.z_loss, **values | options)


def _of_teacher(config: Config, origin: Origin, teacher: Origin) -> dict[str, Any]:
    model, ours, name = teacher.architecture, job_tokenizer(config, origin), shown(teacher.name)
    assert model
    rows = config.model.vocab_size or 0
    if model.head != "tokens":
        raise UserError(f"objective.teacher={name} is a reward model\nGive a language model.")
    if not (theirs := published_tokenizer(teacher.tokenizer)):
        log.info(f"The teacher {name} has no tokenizer, so its ids are taken to be the run's.")
    ids = ours.vocabulary.items(), (theirs or ours).vocabulary.items()
    if not (ids[0] <= ids[1] or ids[1] <= ids[0]) or model.vocab_size < min(rows, ours.vocab_size):
        raise UserError(
            f"objective.teacher={name} has other tokens than {shown(ours.name)}\n"
            "Choose a teacher with the same tokenizer, or set data.tokenizer to the teacher's."
        )
    frozen = model.freeze if model.lora.rank else ["*"]
    fitted = replace(model, vocab_size=rows, mtp_layers=0, freeze=frozen)
    return {"teacher": fitted, "teacher_rows": model.vocab_size}


def choose_optimizer(
    config: Config, origin: Origin, model: Model, kinds: Mapping[str, Optimizer], purpose: Purpose
) -> Optimizer:
    if purpose in ("eval", "generate"):  # nothing is updated
        return kinds["adamw"]
    kind, state = config.optim.kind, origin.goes_on_from(config)
    if kind not in kinds:
        raise UserError(
            f"optim.kind={shown(kind)} is not known\nChoose from {', '.join(kinds)}. For others, "
            "name their file in plugins=[...]."
        )
    if state and (before := state.config["optim"]["kind"]) != kind:
        raise UserError(
            f"{origin.name} has the state of optim.kind={before}, and none for {kind}\nTo change "
            "the optimizer, give it as checkpoint.load with checkpoint.weights_only=true, in a new "
            "run.dir."
        )
    if kind == "adamw" and config.optim.momentum != OptimConfig.momentum:
        raise UserError("optim.momentum has no effect with optim.kind=adamw\nSet optim.betas.")
    optimizer, trained = kinds[kind], (s for s in model.all_parameters.values() if s.spread.trains)
    if isinstance(optimizer, MatrixOptimizer) and not any(
        spec.role in optimizer.matrix_roles and spec.name not in model.tuning.frozen
        for spec in trained
    ):
        raise UserError(
            f"optim.kind={kind} has no effect: no layer's matrix trains, and adapters stay on "
            "AdamW\nRemove it."
        )
    return optimizer
