"""Measures and tests this machine's GPU within a time limit, with no network, and writes a report.

It needs only the standard library and the wheels of `make wheels`, which it installs in a temporary
folder. Without a GPU it runs on the null runtime.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from tools.null_cuda.build import has_real_gpu
from tools.pack_wheels import ROOT, WHEELS

_GRACE_S = 10  # for an interrupted command to say what it has done
_MOST_WORKERS = 3  # their jobs share one GPU's memory, with up to eight ranks each


class Part(NamedTuple):
    verdict: str
    output: str


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=ROOT / "outputs/gpu_report.md")
    parser.add_argument("--minutes", type=float, default=8, help="the limit for all of it")
    options = parser.parse_args()
    started = time.monotonic()
    deadline = started + options.minutes * 60 - 2 * _GRACE_S
    options.out.parent.mkdir(parents=True, exist_ok=True)

    real = has_real_gpu()
    runtime = [] if real else ["-m", "tools.null_cuda", "--"]
    workers = max(2, min(_MOST_WORKERS, len(os.sched_getaffinity(0)) // 3))
    tests = [
        *("-m", "pytest", "tests/cuda", f"--numprocesses={workers}"),
        *("-q", "-rfEp", "--tb=short", "--timeout=400", "-p", "no:cacheprovider"),
    ]
    commands = {  # the benchmark has the GPU to itself
        "Benchmark": [*runtime, "-m", "benchmarks.gpu", f"--rounds={2 if real else 1}"],
        # If time runs out, what only a real GPU can show has come first.
        "Tests of values": [*tests, "-m", "real_gpu"],
        "Other tests": [*tests, "-m", "not real_gpu and not null_runtime"],
    }
    report = ["# GPU report", "On a real GPU." if real else "On the null runtime: no GPU ran."]
    passed = True
    with tempfile.TemporaryDirectory() as packages:
        if wheels := sorted(WHEELS.glob("*.whl")):
            install = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
            commands = {"Wheels": [*install, f"--target={packages}", *wheels], **commands}
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), packages])}
        for title, arguments in commands.items():
            print(f"{title}...", flush=True)
            verdict, output = _run(arguments, environment, deadline)
            passed &= verdict == "passed"
            heading = f"## {title}: {verdict}, {time.monotonic() - started:.0f} s from the start"
            print(heading, output, sep="\n", flush=True)
            report += [heading, *["\n".join(f"    {line}" for line in output.splitlines())]]
            options.out.write_text("\n\n".join(report) + "\n", encoding="utf-8")
    print(f"Report: {options.out}")
    return 0 if passed else 1


def _run(arguments: list, environment: dict[str, str], deadline: float) -> Part:
    if time.monotonic() > deadline:
        return Part("not started, for lack of time", "")
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            verdict = "FAILED" if process.wait(deadline - time.monotonic()) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "STOPPED at the time limit"
        finally:
            _end_group(process)
        output.seek(0)
        return Part(verdict, output.read())


def _end_group(process: subprocess.Popen) -> None:
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGINT)
        try:
            process.wait(_GRACE_S)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(main())
