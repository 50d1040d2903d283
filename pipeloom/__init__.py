"""Pipeloom from Python. Importing it leaves a program's own `model`, `data` and `conf` alone."""

from pipeloom.api import Run, eval, export, plan, train
from pipeloom.child import Error
from pipeloom.imports import CallersFirst
from pipeloom.steps import Result, Stepper, load

__all__ = ["Error", "Result", "Run", "Stepper", "eval", "export", "load", "plan", "train"]

CallersFirst.install()
