"""Estimates a run's time and memory, and searches for its layout and schedule."""

from parallel.planner.flops import model_flops
from parallel.planner.plan import Plan, make_plan

__all__ = ["Plan", "make_plan", "model_flops"]
