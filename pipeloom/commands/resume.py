"""`pipeloom resume`."""

from contextlib import chdir
from functools import partial
from pathlib import Path

from checkpoint.folders import step_folders
from conf.schema import Config
from conf.values import with_keys
from pipeloom.commands.ranks import errors_shown_once
from pipeloom.commands.train import launch_training, run_on_rank
from pipeloom.settings.overrides import parse_options, print_settings
from pipeloom.settings.quoting import override
from pipeloom.settings.saved_run import SavedRun, anchored, load_run, named_run
from support.errors import UserError
from support.text import shell_line, shown
from training.job.resolve import resolve_job
from training.run_folder import check_usable


def main(arguments: list[str]) -> int:
    with errors_shown_once():
        options = parse_options(arguments, "resume")
        if not (name := named_run(options)):
            raise UserError(
                "there is no run to resume\n"
                "Write `pipeloom resume RUN`, with the folder that was printed after `Results:`."
            )
        run = load_run(name, options, "resume")
        config = _going_on(run)
        with chdir(run.folder):
            if options.cfg:
                print_settings([config])
                return 0
            job = resolve_job(config)
            command = partial(_command, anchored(config, ["plugins"], run.folder).plugins)
            return launch_training(partial(run_on_rank, command), job).status


def _going_on(run: SavedRun) -> Config:
    """The config to resume with: in the run's own folder, or as a branch in another."""
    config, checkpoint = run.config, run.checkpoint
    stop = config.train.exit_at_step
    step = checkpoint.name.removeprefix("step_") if checkpoint else ""
    if stop and step.isdecimal() and stop <= int(step) and "train.exit_at_step" not in config.typed:
        config = with_keys(config, {"train.exit_at_step": None})
    if not checkpoint:
        return config
    if Path(config.run.dir or run.dir).resolve() != run.dir.resolve():
        branch = {"checkpoint.load": str(checkpoint), "checkpoint.weights_only": False}
        name = config.wandb.name if "wandb.name" in config.typed else None
        return with_keys(config, {**branch, "wandb.name": name})
    if run.names_step and [checkpoint] != step_folders(run.dir)[:1]:
        check_usable(run.dir)  # a running job would be the cause
        raise UserError(
            f"{shown(checkpoint)} is not its run's newest checkpoint\n"
            "To branch from it, add run.dir=NEW_FOLDER. To go on with the run: "
            + shell_line(["pipeloom", "resume", str(run.dir)])
        )
    return config


def _command(plugins: list[str], run_dir: Path) -> str:
    named = [override("plugins", plugins)] if plugins else []
    return shell_line(["pipeloom", "resume", str(run_dir), *named])
