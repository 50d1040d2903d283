# A W&B sweep over the default tiny model: `wandb sweep examples/sweep.yaml`, then `wandb agent`.
project: pipeloom
program: train.py
method: grid
metric:
  name: val_loss
  goal: minimize
parameters:
  optim.lr:
    values: [0.001, 0.003, 0.01]
  train.global_batch_size:
    values: [16, 32]
# Leave run.dir out: each trial needs a folder of its own, or it resumes the one before.
command:
  - ${env}
  - ${interpreter}
  - ${program}
  - train.steps=100
  - ${args}
