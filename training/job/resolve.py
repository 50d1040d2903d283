"""From a config to a job. All that can be wrong in the settings is found here, before any rank.

Every command takes this route. The weights and the data are inspected first. Then the run that the
job continues, and the defaults for its kind, fill in what the user's files and command leave open;
conf.schema.SetBy has the order. What is still unset is derived, and the job is planned once.
"""

import time
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from checkpoint.huggingface.config import export_config
from conf.schema import Config, SetBy
from conf.values import check_limits, with_keys
from model.assembled import Model
from model.objectives.next_token import NextTokenLoss
from model.objectives.objective import Objective
from parallel.planner import NothingFits, Plan, make_plan
from parallel.planner.auto import Entry
from parallel.planner.plan import LayoutChoice
from parallel.setup import Method, Setup
from support.errors import UserError
from support.log import log
from training import run_folder
from training.job.architecture import build_architecture, settle_model
from training.job.data import (
    WITHOUT_DATA,
    JobData,
    Purpose,
    choose_tokens,
    has_conversations,
    open_data,
    with_own_tokenizer,
)
from training.job.defaults import (
    complete_schedule,
    depends_on_data,
    is_tuning,
    job_defaults,
    length_key,
    without_general_presets,
)
from training.job.degrees import build_setup, check_launch, check_world_size, choose_ranks
from training.job.devices import (
    adopt_cluster,
    check_cluster,
    check_fp8,
    check_host_memory,
    limit_is_assumed,
    local_ranks,
    memory_limit_bytes,
    note_devices,
    note_node_size,
    ranks_per_gpu,
)
from training.job.job import Job, keeping_notices
from training.job.method import build_objective, choose_objective, choose_optimizer, open_teacher
from training.job.origin import Origin, find_origin
from training.job.placement import Placement, adopt_pod, outer_placement
from training.job.plugins import Plugins, load_plugins
from training.job.saved import derived_keys, with_continued_run
from training.job.search import search_job
from training.job.tuning import check_tuning, lora_defaults
from training.tracking.labels import check_labels

# What a tuning job that does not fit tries, in this order. None of it changes the result.
_LESS_MEMORY = (
    {"parallel.recompute": "selective"},
    {"parallel.recompute": "full"},
    {"parallel.recompute": "full", "parallel.shard": "full"},
)
# Prefixes of the keys that `pipeloom.load` has no use for.
_UP_TO_THE_CALLER = (
    *("objective.", "data.sources", "data.validation", "model.mtp_loss_weight"),
    *("train.steps", "train.epochs", "train.tokens", "train.eval_", "train.exit_"),
    *("optim.z_loss", "optim.warmup", "optim.decay_", "optim.wsd_", "optim.min_lr"),
)


@keeping_notices
def plan_job(config: Config, purpose: Purpose = "plan") -> Job:
    """A job with all its settings. Its data is open only if one of them depends on it.

    A plan fetches no weights. Without GPUs, it imports torch only to prepare data.
    """
    started = time.time()
    plugins, outer = load_plugins(config.plugins), outer_placement(config.launch)
    origin = find_origin(config, plugins.catalog, leads=not (outer and outer.rank))
    if purpose in ("train", "load"):
        _check_load_applies(config, origin)
    asked = with_continued_run(without_general_presets(config, origin), origin)
    if purpose in ("train", "preview"):
        _check_has_data(asked, origin)
    config = adopt_cluster(adopt_pod(asked))
    check_world_size(config)

    from_caller, teacher = purpose in WITHOUT_DATA, None
    if from_caller:
        config = _for_a_caller(config, origin, purpose)
    else:
        config = choose_objective(config, origin, plugins.objectives)
        config, teacher = open_teacher(config, plugins.catalog)
    config, layout = settle_model(config, origin, plugins.catalog)
    objective: Objective = NextTokenLoss()
    if not from_caller:
        own = with_own_tokenizer(config, origin)
        objective = build_objective(own, origin, teacher, plugins.objectives)
    if purpose == "generate":
        config = _for_inference(config)
    data, has_data = None, bool(config.data.sources or config.data.validation)
    chat = not from_caller and (
        has_data if objective.reads_pairs else has_conversations(config.data)
    )
    # The data and the weights decide which tokens' rows train beside LoRA's adapters.
    adds_rows = config.model.lora.rank and purpose == "train" and origin.architecture
    if from_caller or chat or adds_rows or depends_on_data(config) or purpose == "preview":
        origin, data = _open(config, origin, purpose, objective)
    if adds_rows:
        origin = _fetched(origin)
    corpus = data.corpus if data and not from_caller else None
    defaults = job_defaults(config, origin, corpus, objective)
    defaults |= lora_defaults(with_own_tokenizer(config, origin), origin, corpus)
    config = config.merged(defaults, SetBy.JOB)
    if from_caller and not config.states("train.global_batch_size"):  # it only bounds the memory
        together = (config.parallel.dp or 1) * config.train.micro_batch_size
        rows = -(-config.train.global_batch_size // together) * together
        config = with_keys(config, {"train.global_batch_size": rows})
    packs = from_caller or objective.reads_pairs or bool(corpus and corpus.has_conversations)
    config = complete_schedule(_for_rows(config, packs), origin, corpus)
    check_limits(config)

    architecture = build_architecture(config.model, plugins.catalog)
    check_tuning(config, architecture, origin)
    method = Method(
        objective, choose_optimizer(config, origin, architecture, plugins.optimizers, purpose)
    )
    _note_idle_settings(asked, config.train.seq_len, architecture, origin, outer)
    config, ((setup, plan), *others) = _spread(
        config, architecture, method, layout, origin, outer, plugins
    )
    note_devices(config, setup, plan)
    note_node_size(setup, outer)
    job = Job(plugins, config, setup, plan, origin, outer, data, started=started, teacher=teacher)
    return replace(job, runners_up=tuple(others), derived=derived_keys(asked, config))


@keeping_notices
def resolve_job(config: Config, purpose: Purpose = "train", new_dir: Path | None = None) -> Job:
    """A job that is ready to launch: its data is prepared and its weights are at hand."""
    training = purpose in ("train", "load")
    folder = Path(config.run.dir or new_dir or run_folder.new_name()).expanduser().absolute()
    if training and not (outer_placement(config.launch) or adopt_pod(config).launch.node_rank):
        run_folder.check_usable(folder)  # first, as a running job changes its checkpoints
    job = plan_job(config, purpose)
    config = job.config
    check_cluster(config, job.outer)
    check_launch(config, job.setup, job.outer)
    if purpose == "train":
        _check_steps(job)
    if training:
        check_labels(config)
        _note_if_not_exportable(job)
        job = replace(job, folder=folder)
    if not job.data:  # it may take hours, so it comes after the quick checks
        settled = config.attributed({"train.seq_len": SetBy.COMMAND})
        origin, data = _open(settled, job.origin, purpose, job.objective)
        job = replace(job, origin=origin, data=data)
        assert job.setup.mask_documents or not job.corpus.has_conversations
    if job.plan.overflow:  # reported after the data's errors, which would make its advice moot
        raise UserError(job.plan.overflow)
    if training:
        check_host_memory(job.setup, job.plan, local_ranks(config, job.outer))
    return fetch_origin(job)


def fetch_origin(job: Job) -> Job:
    return replace(job, origin=_fetched(job.origin), teacher=job.teacher and _fetched(job.teacher))


def _fetched(origin: Origin) -> Origin:
    if origin.kind != "pretrained" or origin.folder:
        return origin
    from checkpoint.huggingface.weights import fetch_weights

    assert origin.architecture
    return replace(origin, folder=fetch_weights(origin.source, origin.architecture))


def _open(
    config: Config, origin: Origin, purpose: Purpose, objective: Objective
) -> tuple[Origin, JobData]:
    if objective.reads_pairs and not (config.data.sources or config.data.validation):
        raise UserError(
            f"objective.kind={config.objective.kind} needs preference pairs\nSet data.sources."
        )
    saves = purpose in ("train", *WITHOUT_DATA)
    tokens = choose_tokens(with_own_tokenizer(config, origin), origin, saves)
    origin = replace(origin, new_tokenizer=tokens.anew)
    return origin, open_data(config, origin, tokens, purpose, objective.reads_pairs)


def _for_rows(config: Config, packs: bool) -> Config:
    """The context must hold a row, and the conversations in a row must not see each other."""
    if packs and "data.mask_documents" in config.typed and not config.data.mask_documents:
        raise UserError(
            "data.mask_documents=false would let the conversations of a row see each other\n"
            "Remove it."
        )
    keys = {
        "model.max_positions": max(config.model.max_positions or 0, config.train.seq_len),
        "data.mask_documents": config.data.mask_documents or packs,
    }
    return with_keys(config, keys)


def _for_inference(config: Config) -> Config:
    """All but the last norm is frozen, so that it takes no gradient, state or saved activation."""
    model = config.model
    if model.lora.rank or model.quantize:
        return config
    present = {
        "layers": model.num_layers,
        "mtp": model.mtp_layers,
        "lm_head": not model.tie_embeddings,
    }
    return with_keys(config, {"model.freeze": ["embedding", *filter(present.get, present)]})


def _for_a_caller(config: Config, origin: Origin, purpose: Purpose) -> Config:
    """For `load` and `generate`, which have no data, schedule or objective of their own."""
    if origin.architecture and origin.architecture.head == "score":
        raise UserError(
            f"{origin.name} is a reward model, which predicts no tokens\nGive a language model."
        )
    if purpose == "generate":
        return with_keys(config, {"launch.max_restarts": 0})
    if config.launch.max_restarts:
        raise UserError("launch.max_restarts would undo the caller's steps\nSet it to 0.")
    if idle := sorted(key for key in config.typed if key.startswith(_UP_TO_THE_CALLER)):
        log.info(f"The caller's rows and calls take the place of {', '.join(idle)}.")
    # These are means over a call, so the gradient would depend on how the rows are split.
    return config.merged({"model.moe.balance_weight": 0.0, "model.moe.z_weight": 0.0}, SetBy.JOB)


def _spread(
    config: Config,
    architecture: Model,
    method: Method,
    layout: LayoutChoice,
    origin: Origin,
    outer: Placement | None,
    plugins: Plugins,
) -> tuple[Config, list[Entry]]:
    """Spread the job over its ranks. Returns the plan, followed by a search's runners-up."""
    found: list[Entry] = []
    if config.parallel.search:
        config, found = search_job(config, architecture, method, layout, outer, plugins.schedules)
    may_shard = config.parallel.shard is None
    config = choose_ranks(config, outer)
    check_fp8(config)

    def planned(config: Config) -> tuple[Config, list[Entry]]:
        setup = build_setup(config, architecture, method, ranks_per_gpu(config, outer))
        plan = found[0].plan if found else _plan(config, setup, layout, outer, plugins)
        chosen = {"parallel.layout": str(plan.layout), "parallel.schedule": plan.schedule}
        return with_keys(config, chosen), [Entry(setup, plan), *found[1:]]

    if (is_tuning(config) or origin.base) and not (found or config.states("parallel.recompute")):
        may_shard &= config.parallel.shard != "none"
        for keys in ({}, *_LESS_MEMORY[: None if may_shard else -1]):
            with suppress(UserError):  # the plan as it was asked for gives the error, below
                fitted, entries = planned(with_keys(config, keys))
                if not entries[0].plan.overflow:
                    return fitted, entries
    return planned(config)


def _plan(
    config: Config, setup: Setup, layout: LayoutChoice, outer: Placement | None, plugins: Plugins
) -> Plan:
    limit_of, parallel = partial(memory_limit_bytes, config, outer=outer), config.parallel
    try:
        return make_plan(
            setup,
            layout,
            parallel.schedule,
            parallel.virtual_stages,
            limit_of(setup),
            plugins.schedules,
            limit_of,
        )
    except NothingFits as error:
        if error.closest and limit_is_assumed(config):  # the real GPUs may be larger
            return error.closest
        raise


def _note_idle_settings(
    asked: Config, seq_len: int, architecture: Model, origin: Origin, outer: Placement | None
) -> None:
    model, train, state = asked.model, asked.train, origin.goes_on_from(asked)
    fresh_layers = architecture.mtp_layers > getattr(origin.architecture, "mtp_layers", 0)
    reasons = {
        "model.mtp_loss_weight": "model.mtp_loss_weight" in asked.typed
        and not architecture.mtp_layers
        and "the model has no m layer",
        "model.init_std": "model.init_std" in asked.typed
        and origin.kind in ("pretrained", "checkpoint")
        and not fresh_layers
        and "the weights are loaded",
        "model.max_positions": asked.source("model.max_positions") > SetBy.RUN
        and (model.max_positions or seq_len) < seq_len
        and f"an export states train.seq_len={seq_len}, which is longer",
        "model.rope.kind": model.rope.kind != "default"
        and asked.source("model.rope.kind") > SetBy.RUN
        and (architecture.rope.factor, architecture.rope.attention_factor) == (1, None)
        and "model.rope.factor is 1",
        "model.options.rope_mscale_all_dim": model.options.get("rope_mscale_all_dim")
        and architecture.rope.factor == 1
        and "RoPE is not scaled",
        "launch.rendezvous": asked.launch.rendezvous
        and asked.launch.nnodes == 1
        and not outer
        and "launch.nnodes is 1",
        "train.trace_step": state
        and (train.trace_step or state.step + 1) <= state.step
        and f"the run is at step {state.step} already",
    }
    for key, reason in reasons.items():
        if reason:
            log.info(f"{key} has no effect: {reason}.")


def _note_if_not_exportable(job: Job) -> None:
    """Warn before training if the model cannot be exported afterwards."""
    try:
        family = export_config(job.setup.architecture, job.config.train.seq_len).family
    except UserError as error:
        log.info(f"Note that {str(error).splitlines()[0]}.")
        return
    if job.balance.bias_rate and not family.publishes_router_bias:
        log.info(f"Note that with model.moe.bias_rate, a {family.name} cannot be exported.")


def _check_has_data(config: Config, origin: Origin) -> None:
    """Python's reference text would spoil weights that have learnt anything else."""
    learnt = origin.state and (
        origin.state.config["data"]["sources"] or origin.state.config["model"]["init_from"]
    )
    from_caller = origin.state and not origin.state.data  # `pipeloom.load` has trained it
    is_given = config.data.sources or config.source("data.sources") > SetBy.RUN
    is_given = is_given or (config.states("data.sources") and not from_caller)
    if (origin.kind == "pretrained" or learnt or from_caller) and not is_given:
        raise UserError(
            f"there is no data to train {origin.name} on\nSet data.sources to your files, or to [] "
            "for a trial on Python's reference text."
        )


def _check_steps(job: Job) -> None:
    config, train = job.config, job.config.train
    for key, step in (("exit_at_step", train.exit_at_step), ("trace_step", train.trace_step)):
        if step and step > train.steps:
            raise UserError(
                f"train.{key}={step} lies after the last of train.steps={train.steps}\n"
                "Lower it, or raise train.steps."
            )
    state = job.origin.goes_on_from(config)
    if job.origin.kind == "checkpoint" and state and state.step >= job.last_step:
        key = "train.exit_at_step" if train.exit_at_step else length_key(config)
        given = f"{key}={getattr(train, key.removeprefix('train.'))}"
        raise UserError(
            f"checkpoint.load is at step {state.step}, so {given} leaves nothing to do"
            "\nRaise it, or set checkpoint.weights_only=true to count from 0."
        )


def _check_load_applies(config: Config, origin: Origin) -> None:
    """The command that began a run may resume it. Any other `load` would be ignored."""
    load = config.checkpoint.load
    if load and origin.kind == "resume" and origin.state:
        began_from = origin.state.config["checkpoint"]["load"]
        if not began_from or Path(began_from).absolute() != Path(load).absolute():
            raise UserError(
                f"checkpoint.load={load} would not be read, because run.dir resumes from its own "
                f"step {origin.state.step}\nTo start from it, choose a new run.dir. To resume, "
                "remove checkpoint.load."
            )
