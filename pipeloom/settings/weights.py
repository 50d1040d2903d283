"""Which weights `eval` and `generate` take, from a run's name or from overrides."""

import argparse
from pathlib import Path

from checkpoint.folders import find_checkpoint
from conf.schema import Config
from conf.values import with_keys
from pipeloom.settings.overrides import compose_requests
from pipeloom.settings.saved_run import SavedRun, load_run, named_run
from support.errors import UserError
from support.log import log
from support.text import shell_line, shown


def config_for_weights(options: argparse.Namespace, command: str) -> tuple[Config, Path]:
    """The config that loads them, and the folder in which its paths start."""
    if name := named_run(options):
        run = load_run(name, options, command)
        config, folder = _of_run(run), run.folder
    else:
        (request,) = compose_requests(options)
        config, folder = _choose_weights(request.config), Path.cwd()
    if options.step is not None:
        config = _at_step(config, name or config.checkpoint.load, options.step)
    return with_keys(config, {"run.dir": None}), folder


def _of_run(run: SavedRun) -> Config:
    config = run.config
    if "run.dir" in config.typed:
        raise UserError("run.dir has no effect: the run is named already\nRemove it.")
    if not run.checkpoint:
        raise UserError(
            f"{shown(run.dir)} holds no checkpoint\nWait for its first save, or train it: "
            + shell_line(["pipeloom", "resume", str(run.dir)])
        )
    return _loading(config, str(run.checkpoint))


def _at_step(config: Config, run: str | None, step: str) -> Config:
    if not run:
        raise UserError("--step chooses among a run's checkpoints\nName a run, or remove --step.")
    return _loading(config, str(find_checkpoint(run, step).absolute()))


def _loading(config: Config, checkpoint: str) -> Config:
    """With its whole state, which knows what its run held out."""
    return with_keys(config, {"checkpoint.load": checkpoint, "checkpoint.weights_only": False})


def _choose_weights(config: Config) -> Config:
    """Choose the weights that training would start from."""
    run_dir, load = config.run.dir, config.checkpoint.load
    if not (run_dir or load or config.model.init_from):
        raise UserError(
            "there are no weights to load\n"
            "Name a run's folder, or set checkpoint.load, run.dir or model.init_from."
        )
    if not run_dir:
        return config
    try:
        find_checkpoint(run_dir)
    except UserError:
        if load or config.model.init_from:
            log.info(f"run.dir {run_dir} holds no checkpoint, so these are not its weights.")
            return config
        raise
    if load:
        log.info(f"checkpoint.load={load} is not read: run.dir has a checkpoint.")
    return _loading(config, run_dir)
