"""From a config to a job. All that can be wrong in the settings is found here, before any rank."""

import time
from copy import deepcopy
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from conf.errors import UserError
from conf.schema import Config
from data.tokenizing.tokenizer import Tokenizer, load_tokenizer
from model.layout import Layout, parse_layout
from parallel.planner import Plan, make_plan
from parallel.setup import Setup
from training import run_folder
from training.job.degrees import build_setup, check_launch, choose_ranks
from training.job.devices import (
    check_host_memory,
    device_notices,
    local_ranks,
    memory_limit_bytes,
    ranks_per_gpu,
)
from training.job.origin import (
    Origin,
    adopt_architecture,
    build_architecture,
    check_architecture,
    find_origin,
)
from training.job.placement import Placement, outer_placement

if TYPE_CHECKING:
    from data.corpus import Corpus


@dataclass(frozen=True)
class Job:
    """What every rank is handed. In `config`, all that was unset or `auto` is filled in."""

    config: Config
    setup: Setup
    plan: Plan
    origin: Origin
    outer: Placement | None  # where torchrun or srun has put this process
    notices: list[str]
    corpus: "Corpus | None" = None
    tokenizer_files: dict[str, bytes] = field(default_factory=dict)
    tokenizer_fingerprint: str = ""
    run_dir: Path | None = None  # this node's proposal; rank 0's holds
    started: float = field(default_factory=time.time)

    @property
    def headline(self) -> str:
        setup, plan = self.setup, self.plan
        return (
            f"{plan.layout} by {plan.schedule} on {setup.world_size} {setup.device} rank(s) in "
            f"{setup.precision}: pp={setup.pp} dp={setup.dp} tp={setup.tp}"
        )


def plan_job(config: Config) -> Job:
    """A job without data or weights. It imports no torch on a machine without GPUs."""
    config = deepcopy(config)
    origin = find_origin(config)
    notices = [*origin.notices, *adopt_architecture(config, origin)]
    layout = _read_layout(config)
    model, parallel = config.model, config.parallel
    model.vocab_size = model.vocab_size or _tokenizer(config, origin).vocab_size
    model.max_positions = max(model.max_positions or 0, config.train.seq_len)
    architecture = build_architecture(model)
    check_architecture(architecture, origin)
    _fill_optim(config)
    if "model.mtp_loss_weight" in config.typed and not model.mtp_layers:
        notices.append("model.mtp_loss_weight has no effect: the model has no m layer.")

    outer = outer_placement(config.launch)
    notices += choose_ranks(config, outer)
    setup = build_setup(config, architecture, ranks_per_gpu(config, outer))
    limit = memory_limit_bytes(config, setup, outer)
    plan = make_plan(setup, layout, parallel.schedule, parallel.virtual_stages, limit)
    parallel.layout, parallel.schedule = str(plan.layout), plan.schedule
    notices += device_notices(config, setup, plan)
    return Job(config, setup, plan, origin, outer, notices)


def resolve_job(config: Config, training: bool = True, new_dir: Path | None = None) -> Job:
    """A job that is ready to launch: its data is prepared and its weights are at hand."""
    started = time.time()
    job = plan_job(config)
    config, origin = job.config, job.origin
    check_launch(config, job.setup, job.outer)
    if config.launch.rendezvous and config.launch.nnodes == 1 and not job.outer:
        job.notices.append("launch.rendezvous has no effect with launch.nnodes=1.")
    run_dir = None
    if training:
        _check_steps(config, origin)
        _check_load_applies(config, origin)
        run_dir = Path(config.run.dir or new_dir or run_folder.new_name()).expanduser().absolute()
        if config.launch.node_rank == 0 and not job.outer:
            run_folder.check_usable(run_dir)

    tokenizer = _tokenizer(config, origin)
    if origin.state and origin.state.tokenizer_fingerprint != tokenizer.fingerprint:
        raise UserError(
            f"data.tokenizer={config.data.tokenizer} is not the tokenizer of {origin.name}\n"
            "Leave data.tokenizer unset to use the checkpoint's own."
        )
    job = replace(
        job,
        tokenizer_files=tokenizer.files(),
        tokenizer_fingerprint=tokenizer.fingerprint,
        run_dir=run_dir,
        started=started,
    )
    job = _open_data(job, tokenizer, training)
    if job.plan.overflow:  # only now: its advice would mislead if the data is too short anyway
        raise UserError(job.plan.overflow)
    if training:
        check_host_memory(job.setup, job.plan, local_ranks(config, job.outer))
    return fetch_origin(job)


def fetch_origin(job: Job) -> Job:
    if job.origin.kind != "pretrained":
        return job
    from checkpoint.huggingface.weights import fetch_weights

    if count := job.setup.architecture.mtp_layers:
        job.notices.append(f"{job.origin.name} has no multi-token layers: {count} start fresh.")
    folder = fetch_weights(job.origin.name, job.setup.architecture)
    return replace(job, origin=replace(job.origin, folder=folder))


def _open_data(job: Job, tokenizer: Tokenizer, training: bool) -> Job:
    from data.corpus import open_corpus

    config, state = job.config, job.origin.state
    corpus = open_corpus(
        config.data,
        tokenizer,
        job.setup.architecture.vocab_size,
        config.train.seq_len,
        need_validation=config.train.eval_every > 0 or not training,
        need_training=training,
        notify=job.notices.append,
    )
    if training and state and (job.origin.kind == "resume" or not config.checkpoint.weights_only):
        job.notices.extend(corpus.check_resume(state.data))
    return replace(job, corpus=corpus)


def _read_layout(config: Config) -> Layout | Literal["even", "auto"]:
    """Also settles the model's depth."""
    model, parallel = config.model, config.parallel
    word = str(parallel.layout)[:20].strip("'\" \r\n").lower()
    if word in ("even", "auto"):
        model.num_layers = model.default_layers if model.num_layers is None else model.num_layers
        model.mtp_layers = model.mtp_layers or 0
        return "even" if word == "even" else "auto"
    layout = parse_layout(parallel.layout, parallel.pp, model.num_layers, model.mtp_layers)
    model.num_layers, model.mtp_layers = layout.num_layers, layout.mtp_layers
    each = len(layout.stages) // parallel.pp
    if parallel.virtual_stages not in (None, each):
        raise UserError(
            f"parallel.virtual_stages={parallel.virtual_stages}, but parallel.layout gives each "
            f"rank {each}\nRemove parallel.virtual_stages, or set parallel.layout=even."
        )
    return layout


def _tokenizer(config: Config, origin: Origin) -> Tokenizer:
    return load_tokenizer(config.data.tokenizer or origin.tokenizer)


def _fill_optim(config: Config) -> None:
    optim = config.optim
    optim.min_lr = optim.lr / 10 if optim.min_lr is None else optim.min_lr
    if optim.warmup_steps is None:
        optim.warmup_steps = config.train.steps // 10
    if optim.min_lr > optim.lr:
        raise UserError(f"optim.min_lr={optim.min_lr} is above optim.lr={optim.lr}\nLower it.")
    if len(optim.betas) != 2:
        raise UserError(f"optim.betas is {optim.betas}\nGive two numbers, such as [0.9,0.95].")


def _check_steps(config: Config, origin: Origin) -> None:
    train = config.train
    for key, step in (("exit_at_step", train.exit_at_step), ("trace_step", train.trace_step)):
        if step and step > train.steps:
            raise UserError(
                f"train.{key}={step} lies after the last of train.steps={train.steps}\n"
                "Lower it, or raise train.steps."
            )
    whole = origin.kind == "checkpoint" and not config.checkpoint.weights_only
    key = "exit_at_step" if train.exit_at_step else "steps"
    if whole and origin.state and origin.state.step >= (last := getattr(train, key)):
        raise UserError(
            f"checkpoint.load is at step {origin.state.step}, so train.{key}={last} leaves nothing "
            "to do\nRaise it, or set checkpoint.weights_only=true to count from 0."
        )


def _check_load_applies(config: Config, origin: Origin) -> None:
    """The command that began a run may resume it. Any other `load` would be passed over."""
    load = config.checkpoint.load
    if load and origin.kind == "resume" and origin.state:
        began_from = origin.state.config["checkpoint"]["load"]
        if not began_from or Path(began_from).absolute() != Path(load).absolute():
            raise UserError(
                f"checkpoint.load={load} would not be read, because run.dir resumes from its own "
                f"step {origin.state.step}\nTo start from it, choose a new run.dir. To resume, "
                "remove checkpoint.load."
            )
