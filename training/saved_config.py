"""A run's config.yaml."""

from dataclasses import asdict
from pathlib import Path

import yaml

from conf.schema import Config
from training.run_folder import explained


def write_config(run_dir: Path, config: Config) -> None:
    with explained(run_dir):
        scratch = run_dir / ".config.yaml"
        text = yaml.safe_dump(asdict(config), sort_keys=False, allow_unicode=True)
        scratch.write_text(text, encoding="utf-8")
        scratch.replace(run_dir / "config.yaml")
