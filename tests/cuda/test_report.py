"""The report must not crash on its first real GPU."""

import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.processes import ROOT

pytestmark = pytest.mark.null_runtime
COLLECT_WITHOUT_THE_PEERS = """
import importlib.metadata, sys, pytest

PEERS = "trl", "peft", "torchao", "bitsandbytes", "compressed_tensors", "datasets"
sys.modules.update(dict.fromkeys(PEERS))
find = importlib.metadata.distribution
importlib.metadata.distribution = lambda name: find("absent" if name in PEERS else name)
sys.exit(pytest.main(["tests/cuda", "--collect-only", "--quiet", "-p", "no:cacheprovider"]))
"""


def test_every_part_runs_and_the_null_runtime_gets_no_speed(python):
    run = python("-m", "tools.gpu_report", "--small", "--out=report.md", null=True)
    report = (run.folder / "report.md").read_text()
    assert report.count(": passed,") >= 3 and report.count("GiB at most") == 7
    results = [line for line in report.splitlines() if line.startswith("- **")]
    assert [line.split()[1].strip("*:") for line in results] == [
        *("MFU", "Pipeloom", "Pipeloom", "The", "fp8", "Compiled")
    ]
    assert all("no figure without a GPU" in line for line in results)
    assert "tokens/s" not in report and "TFLOP/s" not in report
    for line, target in zip(results, ["50.0%", "1.10×", "1.50×"], strict=False):
        assert f"target is {target})" in line


def test_a_run_cut_short_says_what_it_lacks(tmp_path):
    command = ["-m", "tools.gpu_report", "--small", "--minutes=0.2", f"--out={tmp_path}/report.md"]
    assert subprocess.run([sys.executable, *command], cwd=ROOT).returncode == 1
    report = (tmp_path / "report.md").read_text()
    assert "STOPPED at the time limit" in report and "Other tests: not started" in report


def test_wheels_for_another_python_are_named_and_left_alone(tmp_path):
    shutil.copytree(ROOT / "tools", tmp_path / "tools")

    def report(version):
        (tmp_path / "wheels" / version).mkdir(parents=True)
        (tmp_path / "wheels" / version / "absent-1-py3-none-any.whl").touch()
        command = [sys.executable, "-m", "tools.gpu_report", "--minutes=0"]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout

    other, own = report("3.0"), report(sysconfig.get_python_version())
    assert "wheels/ has none for this Python" in other and "## Wheels" not in other
    assert "wheels/ has none for this Python" not in own and "## Wheels" in own


def test_the_tests_load_without_the_packages_that_the_wheels_leave_out():
    subprocess.run([sys.executable, "-c", COLLECT_WITHOUT_THE_PEERS], cwd=ROOT, check=True)
