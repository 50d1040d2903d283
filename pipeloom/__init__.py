"""Pipeloom from Python. Importing it leaves a program's own `model`, `data` and `conf` alone."""

from pipeloom.api import Error, Run, plan, train
from pipeloom.imports import CallersFirst

__all__ = ["Error", "Run", "plan", "train"]

CallersFirst.install()
