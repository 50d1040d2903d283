"""A schedule: 1F1B on stages that go down the ranks and back up, so rank 0 has both ends.

pipeloom train 'plugins=[examples/v_shaped.py]' parallel.schedule=v_shaped parallel.pp=2
"""

from pipeloom.extend import Action, Op, Plugin, Schedule, folded_ranks


def orders(num_stages, pp, microbatches):
    """Give each pass a time, where a forward takes 1 and a backward 2, and sort by that."""
    interval = 3 * num_stages // pp  # a rank's work for one micro-batch
    timed = [[] for _ in range(pp)]
    for stage, rank in enumerate(folded_ranks(num_stages, pp)):
        for microbatch in range(microbatches):
            start, back = microbatch * interval, num_stages + 2 * (num_stages - 1 - stage)
            timed[rank].append((start + stage, Action(Op.FORWARD, stage, microbatch)))
            timed[rank].append((start + back, Action(Op.BACKWARD, stage, microbatch)))
    return [[action for _, action in sorted(own)] for own in timed]


plugin = Plugin(schedules=[Schedule("v_shaped", orders, folded_ranks, fewest_stages=2)])
