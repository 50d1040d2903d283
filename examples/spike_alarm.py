"""A callback: says when the loss jumps far above its recent values.

pipeloom train 'plugins=[examples/spike_alarm.py]'
"""

from collections import deque
from statistics import median

from pipeloom.extend import Plugin

recent = deque(maxlen=50)


def watch(metrics):
    if recent and metrics["loss"] > 1.5 * median(recent):
        print(f"Spike at step {metrics['step']}: the loss is {metrics['loss']:.2f}", flush=True)
    recent.append(metrics["loss"])


plugin = Plugin(callbacks=[watch])
