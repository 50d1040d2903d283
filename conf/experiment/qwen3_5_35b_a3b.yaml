# @package _global_
# Qwen3.5-35B-A3B from fresh weights, with its multi-token layer, on two nodes of eight 80 GB GPUs.
# Add data.sources and data.tokenizer, and see docs/clusters.md for launch.*.
# Install the extra `fla`: without its kernels, a step is planned at over three times the time.
defaults:
  - override /model: qwen3_5_35b_a3b

model:
  mtp_layers: 1

parallel:
  pp: 2
  dp: 8
  ep: 8
  layout: auto
  shard: optimizer

train:
  device: cuda
  steps: 10000
  seq_len: 4096
  micro_batch_size: 1
  global_batch_size: 512
  eval_every: 1000

optim:
  lr: 3.0e-4
  warmup_steps: 500

data:
  validation_fraction: 0.001

checkpoint:
  every: 500
