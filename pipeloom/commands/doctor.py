"""`pipeloom doctor`."""

import tempfile
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from checkpoint.manifest import KINDS
from checkpoint.slices import ELEMENT_BYTES
from model.assembled import model_parameters
from model.attention_kernels import AttentionShape
from pipeloom.commands.ranks import errors_shown_once
from pipeloom.commands.verify import fit_to_machine, show_comparison
from pipeloom.settings.overrides import load_config
from support.errors import UserError
from support.log import log
from support.text import format_bytes, some
from training import run_folder
from training.job.devices import (
    check_cluster,
    check_devices,
    check_host_memory,
    choose_precision,
    local_ranks,
)
from training.job.job import Job
from training.job.resolve import fetch_origin, plan_job

if TYPE_CHECKING:
    from training.doctor.examine import Findings
    from training.launch.rank import Rank


class _Asked(NamedTuple):
    """Facts of the user's job. The ranks run a shrunken job, which this machine can verify."""

    precision: str
    attention: frozenset[AttentionShape]
    run_dir: Path
    checkpoint_bytes: int
    faults: list[str]


def main(arguments: list[str]) -> int:
    with errors_shown_once():
        config = load_config(arguments, "doctor")
        job = fit_to_machine(config)
        precision = choose_precision(config.train.precision, job.setup.device)
        asked = _summarize(plan_job(config), precision)
        import training.doctor.examine
        import training.verify.comparison  # noqa: F401 - both once, before the ranks fork
        from training.launch.processes import launch

        return launch(partial(_doctor, asked), fetch_origin(job)).status


def _summarize(job: Job, precision: str) -> _Asked:
    config, setup = job.config, job.setup
    faults = [job.plan.overflow] if job.plan.overflow else []
    try:
        check_cluster(config, job.outer)
        check_devices(config, setup, job.outer)
        check_host_memory(setup, job.plan, local_ranks(config, job.outer))
    except UserError as error:
        faults.append(str(error))
    specs = model_parameters(setup.architecture).values()
    elements = sum(spec.numel() * (len(KINDS) if spec.spread.trains else 1) for spec in specs)
    # A new checkpoint is written before the oldest is deleted, so count one more.
    kept = (config.checkpoint.keep or 1) + 1 if config.checkpoint.every else 1
    run_dir = Path(config.run.dir or run_folder.new_name()).expanduser().absolute()
    size = kept * elements * ELEMENT_BYTES
    return _Asked(precision, setup.attention_shapes, run_dir, size, faults)


def _doctor(asked: _Asked, job: Job, rank: "Rank") -> int:
    from parallel.device import platform_of
    from training.doctor.examine import examine, showing_warnings, warnings_of

    log.info(f"Measuring {job.setup.world_size} {job.setup.device} rank(s).")
    platform = platform_of(rank.device.type)
    with tempfile.TemporaryDirectory(prefix="pipeloom-") as scratch:
        backend_log = platform.start_log(Path(scratch, "log"))
        with showing_warnings(platform, backend_log) as logged:
            findings = examine(
                job, rank, asked.precision, asked.attention, asked.run_dir, backend_log
            )
            log.info("\n".join(["", *_report(findings, asked.precision), ""]))
            equal = show_comparison(job, rank)

    faults = [*asked.faults]
    if isinstance(findings.storage, UserError):
        faults.append(str(findings.storage))
    if not equal:
        faults.append(
            "the ranks do not compute what one process does; see above\n"
            "Run `pipeloom verify` with fewer ranks, or on each machine, to find where."
        )
    faults = list(dict.fromkeys(fault for own in rank.host.gather(faults) for fault in own))
    warnings = warnings_of(findings, asked.checkpoint_bytes)
    if warned := [str(number) for number, own in enumerate(rank.host.gather(bool(logged))) if own]:
        warnings.append(f"NCCL warned at rank(s) {some(warned)}, in their nodes' output above.")
    lines = [*(f"warning: {text}" for text in warnings), *(f"fault: {text}" for text in faults)]
    verdict = f"{len(faults)} fault(s), {len(warnings)} warning(s). For plans with these speeds:"
    log.info("\n".join(["", *lines, verdict, " ".join(findings.planner_keys())]))
    return int(bool(faults))


def _report(findings: "Findings", precision: str) -> list[str]:
    precision = "bf16" if precision == "fp8" else precision  # as the planner scales from bf16
    lines = [", ".join(f"{name} {number}" for name, number in findings.ranks[0].versions.items())]
    for number, rank in enumerate(findings.ranks):
        lines.append(
            f"rank {number} on {rank.host}: {rank.device}, {rank.tflops:.3g} {precision} TFLOP/s"
        )
    lines += dict.fromkeys(rank.attention for rank in findings.ranks if rank.attention)
    for axis, ranks, gbps in findings.groups:
        lines.append(f"{axis} ranks {some([str(rank) for rank in ranks])}: {gbps:,.1f} Gbit/s")
    if not isinstance(storage := findings.storage, UserError):
        lines.append(
            f"{storage.folder}: {storage.kind}, {format_bytes(storage.free_bytes)} free, writes "
            f"{format_bytes(storage.bytes_per_s)}/s; all ranks see it, and it locks and renames"
        )
    return lines
