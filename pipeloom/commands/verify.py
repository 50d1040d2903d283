"""`pipeloom verify`."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from conf.schema import Config
from conf.values import with_keys
from pipeloom.commands.ranks import errors_shown_once
from pipeloom.settings.overrides import load_config
from support.log import log
from support.text import counted
from training.job.defaults import describe_defaults
from training.job.degrees import check_launch, choose_compile
from training.job.devices import can_share, gpus_needed, local_ranks, ranks_per_gpu, visible_gpus
from training.job.job import Job, keeping_notices
from training.job.origin import Origin
from training.job.resolve import fetch_origin, plan_job
from training.verify.shrink import shrink, widths

if TYPE_CHECKING:
    from training.launch.rank import Rank
    from training.verify.comparison import Comparison, Difference

_LISTED = 5


def main(arguments: list[str]) -> int:
    with errors_shown_once():
        job = fit_to_machine(load_config(arguments, "verify"))
        import training.verify.comparison  # noqa: F401 - once, before the ranks fork
        from training.launch.processes import launch

        return launch(_verify, fetch_origin(job)).status


@keeping_notices
def fit_to_machine(asked: Config) -> Job:
    """Plan the job at full size and then shrink it, so it keeps the real layout and schedule."""
    if asked.train.device == "auto" and visible_gpus("auto"):
        asked = with_keys(asked, {"train.device": "cuda"})
    job = _on_these_devices(plan_job(asked), asked)
    check_launch(job.config, job.setup, job.outer)
    ranks = local_ranks(job.config, job.outer)
    narrow = shrink(job.setup, job.plan, ranks, job.plugins.schedules)
    if narrow == job.setup:
        return job
    before = widths(job.setup)
    after = {name: width for name, width in widths(narrow).items() if width != before[name]}
    keys = {f"{'train' if name == 'seq_len' else 'model'}.{name}": after[name] for name in after}
    changes = ", ".join(f"{name} {before[name]} -> {after[name]}" for name in after)
    log.info(
        f"Shrunk to fit this machine, with fresh weights: {changes}. "
        "Layout, schedule and parallelism are unchanged."
    )
    return replace(
        job, config=with_keys(job.config, keys), setup=narrow, origin=Origin(), teacher=None
    )


def _on_these_devices(job: Job, asked: Config) -> Job:
    setup = job.setup
    gpus = visible_gpus(setup.device)
    needed = gpus_needed(local_ranks(job.config, job.outer), job.outer)
    keys: dict[str, Any] = {}
    if setup.device != "cpu" and gpus < needed:
        forbidden = "parallel.share_gpus" in asked.typed and not asked.parallel.share_gpus
        if gpus and not forbidden and can_share(setup.device, needed / gpus):
            keys["parallel.share_gpus"] = True
            log.info(f"Verifying with {needed} ranks on {counted(gpus, 'shared GPU')}.")
        elif setup.device == "cuda":
            keys["train.device"] = "cpu"
            keys["train.compile"] = choose_compile(asked.train.compile, "cpu")
            log.info("Verifying on the CPU: this machine lacks a GPU for each rank.")
    if asked.train.precision == "auto" and setup.precision != "fp32":
        keys["train.precision"] = "fp32"
        log.info("Verifying in fp32, where faults show; train.precision=bf16 overrules.")
    config = with_keys(job.config, keys)
    train, sharing = config.train, ranks_per_gpu(config, job.outer)
    setup = replace(setup, device=train.device, precision=train.precision, ranks_per_gpu=sharing)
    return replace(job, config=config, setup=replace(setup, compile=train.compile == "true"))


def _verify(job: Job, rank: "Rank") -> int:
    return 0 if show_comparison(job, rank) else 1


def show_comparison(job: Job, rank: "Rank") -> bool:
    """Whether the ranks match one process."""
    from training.verify.comparison import compare

    defaults = describe_defaults(job.config) if job.data else []
    for line in [job.headline, *defaults, *job.notices, "Running a step on random tokens."]:
        log.info(line)
    comparison = compare(job, rank)
    log.info("\n".join(_report(comparison)))
    return comparison.matches


def _report(comparison: "Comparison") -> list[str]:
    from training.verify.comparison import relative

    lines = ["", f"{'':18}{'in parallel':>14}{'one process':>14}{'difference':>12}"]
    for name, (ours, reference) in comparison.scalars.items():
        lines.append(f"{name:18}{ours:14.7g}{reference:14.7g}{relative(ours, reference):12.1e}")
    if unequal := [each for each in comparison.weights if each.size]:
        lines += ["", f"Initial weights differ in {len(unequal)} parameter(s):", *_rows(unequal)]
    else:
        lines += ["", f"Initial weights are bit-equal in all {len(comparison.weights)} parameters."]
    if names := comparison.miscounted:
        lines.append(f"Not held exactly once: {', '.join(names[:_LISTED])}")
    if routing := comparison.routing:
        lines += [
            f"The routers' scores differ by up to {routing.score_difference:.1e}. Near-ties that "
            f"fell otherwise: {routing.near_ties:,} of {routing.decisions:,} choices.",
            "The ranks took the choices of one process.",
        ]
    lines += ["Worst raw gradients, as a share of each one's largest entry:"]
    lines += _rows(comparison.gradients)
    if comparison.updates:
        lines += ["Worst updates from equal gradients, likewise:", *_rows(comparison.updates)]
    verdict = "OK: equal to" if comparison.matches else "MISMATCH: not equal to"
    return [*lines, "", f"{verdict} one process within {comparison.tolerance:g}."]


def _rows(differences: list["Difference"]) -> list[str]:
    return [f"  {size:7.1e}  {name} (rank {rank})" for size, name, rank in differences[:_LISTED]]
