"""Run a command on the null runtime: python -m tools.null_cuda --gpus 2 train.py parallel.pp=2"""

import argparse
import os
import sys
from pathlib import Path

from tools.null_cuda.build import environment

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gpus", type=int, default=1)
parser.add_argument("--logs", type=Path, help="a folder for each process's calls, as PID.log")
parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for this Python")
options = parser.parse_args()
if options.logs:
    options.logs.mkdir(parents=True, exist_ok=True)
variables = os.environ | environment(options.gpus, options.logs and options.logs.absolute())
arguments = options.arguments[1:] if options.arguments[:1] == ["--"] else options.arguments
os.execve(sys.executable, [sys.executable, *arguments], variables)
