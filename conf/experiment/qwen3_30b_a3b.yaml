# @package _global_
# Qwen3-30B-A3B from fresh weights on two nodes of eight 80 GB GPUs, with ep inside each node.
# Add data.sources and data.tokenizer, and see docs/clusters.md for launch.*.
defaults:
  - override /model: qwen3_30b_a3b

parallel:
  pp: 2
  dp: 8
  ep: 8
  layout: Et*11|t*13|t*13|t*11L
  schedule: dualpipev  # hides the all-to-all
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
