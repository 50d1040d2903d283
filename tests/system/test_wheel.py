"""Installed without the checkout, the commands work from any folder."""

import os
import sys
import sysconfig
from pathlib import Path

import pytest

from tests.system.hosts import ROOT, call, read_metrics

pytestmark = [pytest.mark.system, pytest.mark.timeout(600)]


@pytest.mark.parametrize("source", [ROOT, f"git+file://{ROOT}"], ids=["wheel", "git"])
def test_an_installed_pipeloom_trains_resumes_and_exports(tmp_path, source):
    call(sys.executable, "-m", "venv", tmp_path / "venv")
    call(tmp_path / "venv/bin/pip", "install", "--no-deps", source)
    (packages,) = tmp_path.glob("venv/lib/python*/site-packages")
    assert not any(
        (packages / name).exists() for name in ("model", "data", "conf", "support", "tests")
    )
    # Borrows the dependencies. Such a path's own .pth files, the checkout's too, are not read.
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}

    def installed(program, *arguments):
        return call(tmp_path / "venv/bin" / program, *arguments, cwd=tmp_path, env=environment)

    # A user's own folders of the same names must not get in the way.
    for name in ("data", "model", "conf"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("raise SystemExit('the wrong package')")
    where = installed("python", "-P", "-c", "import pipeloom, model; print(model.__file__)")
    assert Path(where.strip()).is_relative_to(packages)
    (tmp_path / "training.py").write_text("STEPS = 2")
    for imports in ("training, pipeloom", "pipeloom, training"):
        call_it = "pipeloom.train([f'train.steps={training.STEPS}'])"
        assert installed(
            "python", "-c", f"import {imports}; print(len({call_it}.metrics))"
        ).endswith("\n2\n")

    job = ["train", "+experiment=llama_pp4", "train.steps=4", "wandb.mode=offline", "run.dir=run"]
    assert "To resume: pipeloom train" in installed("pipeloom", *job, "train.exit_at_step=2")
    installed("python", "-m", "pipeloom", *job, "parallel.pp=2")
    assert [row["step"] for row in read_metrics(tmp_path / "run")] == [1, 2, 3, 4]
    assert len(list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))) == 2
    assert (packages / "pipeloom/_app/data/shipped/sign_off.jsonl").is_file()
    installed("pipeloom", "plan", "+experiment=llama3_70b", "--sbatch", "job.sbatch")
    assert "#SBATCH --nodes=8\n" in (tmp_path / "job.sbatch").read_text()
    installed("pipeloom", "export", "run", "out")
    assert (tmp_path / "out/config.json").exists()
