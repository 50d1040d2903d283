"""When offloaded activations leave the device and come back. The executor and the planner read it.

The device holds the activations of the running pass and of at most one other pass.
"""

from collections.abc import Sequence
from typing import NamedTuple

from parallel.schedule.program import Action, Op

Key = tuple[int, int]  # stage and micro-batch


class Moves(NamedTuple):
    """The offloading work that goes with one pass. Releases come before the fetch."""

    release: tuple[Key, ...] = ()  # wait for their copies to the host, and free the originals
    fetch: Key | None = None  # start the copy back, for the pass after this one
    offload: bool = False  # a forward: start copying what it saves


def offload_moves(actions: Sequence[Action]) -> dict[Action, Moves]:
    """The moves for each pass of one rank. Activations that are needed again soon stay put."""
    passes = [action for action in actions if action.peer is None]
    backward_at = {
        (action.stage, action.microbatch): index
        for index, action in enumerate(passes)
        if action.op in (Op.BACKWARD, Op.BACKWARD_INPUT)
    }
    fetches: dict[int, Key] = {}
    releases: dict[int, tuple[Key, ...]] = {}
    leaving: dict[int, Key] = {}
    for index, action in enumerate(passes):
        key = action.stage, action.microbatch
        if action.op is Op.FORWARD and backward_at.get(key, 0) > index + 2:
            leaving[index] = fetches[backward_at[key] - 1] = key
    for index, key in leaving.items():
        # The copies may overlap the next pass, unless that pass needs their memory for a fetch.
        end = index + 1 if index + 1 in fetches else index + 2
        releases[end] = (*releases.get(end, ()), key)
    return {
        action: Moves(releases.get(index, ()), fetches.get(index), index in leaving)
        for index, action in enumerate(passes)
    }
