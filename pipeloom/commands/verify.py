"""`pipeloom verify`."""

from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

from conf.messages import counted
from conf.schema import Config
from pipeloom.commands.ranks import errors_shown_once
from pipeloom.printing.display import Display
from pipeloom.settings.overrides import load_config
from training.job.degrees import check_launch
from training.job.devices import can_share, gpus_needed, local_ranks, ranks_per_gpu, visible_gpus
from training.job.origin import Origin
from training.job.resolve import Job, fetch_origin, plan_job
from training.verify.shrink import shrink, widths

if TYPE_CHECKING:
    from training.launch.rank import Rank
    from training.verify.comparison import Comparison, Difference

_LISTED = 5


def main(arguments: list[str]) -> int:
    with errors_shown_once():
        job = fit_to_machine(load_config(arguments, "verify"))
        import training.verify.comparison  # noqa: F401
        from training.launch.processes import launch

        return launch(_verify, fetch_origin(job)).status


def fit_to_machine(asked: Config) -> Job:
    """Planned first, so that the layout and the order of work are those of the real run."""
    if asked.train.device == "auto" and visible_gpus("auto"):
        asked = deepcopy(asked)
        asked.train.device = "cuda"
    job = plan_job(asked)
    config, setup, train = job.config, job.setup, job.config.train
    ranks = local_ranks(config, job.outer)
    gpus, needed = visible_gpus(setup.device), gpus_needed(ranks, job.outer)
    if setup.device != "cpu" and gpus < needed:
        forbidden = "parallel.share_gpus" in asked.typed and not asked.parallel.share_gpus
        if gpus and not forbidden and can_share(setup.device, needed / gpus):
            config.parallel.share_gpus = True
            job.notices.append(f"Verifying with {needed} ranks on {counted(gpus, 'shared GPU')}.")
        elif setup.device == "cuda":
            train.device = "cpu"
            job.notices.append("Verifying on the CPU: this machine lacks a GPU for each rank.")
    if asked.train.precision == "auto" and setup.precision != "fp32":
        train.precision = "fp32"
        job.notices.append("Verifying in fp32, where faults show; train.precision=bf16 overrules.")
    sharing = ranks_per_gpu(config, job.outer)
    setup = replace(setup, device=train.device, precision=train.precision, ranks_per_gpu=sharing)
    check_launch(config, setup, job.outer)

    narrow = shrink(setup, job.plan, ranks)
    if narrow == setup:
        return replace(job, setup=setup)
    changes = []
    for (name, before), after in zip(widths(setup).items(), widths(narrow).values(), strict=True):
        setattr(train if name == "seq_len" else config.model, name, after)
        changes += [f"{name} {before} -> {after}"] * (before != after)
    job.notices.append(
        f"Shrunk to fit this machine, with fresh weights: {', '.join(changes)}. "
        "Layout, schedule and parallelism are unchanged."
    )
    return replace(job, setup=narrow, origin=Origin())


def _verify(job: Job, rank: "Rank") -> int:
    return 0 if show_comparison(job, rank) else 1


def show_comparison(job: Job, rank: "Rank") -> bool:
    """Whether the ranks match one process."""
    from training.verify.comparison import compare

    display = Display(rank.number == 0)
    for line in [job.headline, *job.notices, "Running a step on random tokens."]:
        display.notify(line)
    comparison = compare(job, rank)
    display.notify("\n".join(_report(comparison)))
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
    lines += ["Worst raw gradients, as a share of each one's largest entry:"]
    lines += _rows(comparison.gradients)
    verdict = "OK: equal to" if comparison.matches else "MISMATCH: not equal to"
    return [*lines, "", f"{verdict} one process within {comparison.tolerance:g}."]


def _rows(differences: list["Difference"]) -> list[str]:
    return [f"  {size:7.1e}  {name} (rank {rank})" for size, name, rank in differences[:_LISTED]]
