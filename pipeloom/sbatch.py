"""Slurm's side of a job: the script for a plan, and the line that resumes a run."""

import os
from pathlib import Path

import support
from pipeloom.settings.quoting import override
from support.errors import UserError
from support.text import shell_line
from training.job.job import Job

SCRIPT = Path(support.__file__).parents[1] / "slurm/train.sbatch"
_FROM_THE_ALLOCATION = ("launch.nnodes=", "launch.node_rank=", "launch.rendezvous=")


def script_for(job: Job, arguments: list[str]) -> str:
    """The shipped script, with this job's nodes and settings. sbatch's line may add more."""
    setup, nodes = job.setup, job.config.launch.nnodes
    # The number of ranks gives that of the nodes only if each rank has a GPU of its own.
    if setup.device != "cpu" and not job.config.parallel.share_gpus:
        nodes, left_over = divmod(setup.world_size, setup.node_size)
        if left_over:
            raise UserError(
                f"the job's {setup.world_size} ranks do not fill nodes of {setup.node_size} GPUs\n"
                "Set cluster.gpus_per_node to a divisor of that number."
            )
    header, rest = SCRIPT.read_text(encoding="utf-8").split("#SBATCH", 1)
    options = "".join(f"#SBATCH {option}\n" for option in _resources(job, nodes))
    own = [word for word in arguments if not word.lstrip("+").startswith(_FROM_THE_ALLOCATION)]
    given = f'set -- {shell_line(own)} "$@"\n'
    about = f"# From pipeloom plan, for {setup.named_degrees}. Submit it: sbatch --time=TIME FILE"
    body = rest.replace("pipefail\n", f"pipefail\n{given}", 1)
    return f"{header.splitlines()[0]}\n{about}\n{options}#SBATCH{body}"


def resume_line(job: Job) -> str | None:
    """In an allocation, the command that resumes the run in another like it."""
    if "SLURM_JOB_ID" not in os.environ:
        return None
    nodes = job.config.launch.nnodes
    if job.outer:
        nodes = job.setup.world_size // job.outer.local_size
    options = _resources(job, nodes)
    for name in "partition", "account", "qos":
        if value := os.environ.get(f"SLURM_JOB_{name.upper()}"):
            options.append(f"--{name}={value}")
    start, end = (os.environ.get(f"SLURM_JOB_{name}_TIME", "") for name in ("START", "END"))
    if start.isdigit() and end.isdigit():
        options.append(f"--time={round((int(end) - int(start)) / 60)}")
    settings = ["--config-path", str(job.run_dir), override("run.dir", job.run_dir)]
    settings += ["train.exit_at_step=null"] if job.config.train.exit_at_step else []
    return shell_line(["sbatch", *options, f"--chdir={Path.cwd()}", str(SCRIPT), *settings])


def _resources(job: Job, nodes: int) -> list[str]:
    gpus = round(job.setup.world_size / job.setup.ranks_per_gpu / nodes)
    return [f"--nodes={nodes}", *[f"--gpus-per-node={gpus}"] * (job.setup.device != "cpu")]
