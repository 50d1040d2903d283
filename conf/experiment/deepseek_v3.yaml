# @package _global_
# DeepSeek-V3 from fresh weights, with its multi-token layer, on 128 nodes of eight 80 GB GPUs.
# Add data.sources and data.tokenizer, and see docs/clusters.md for launch.*.
defaults:
  - override /model: deepseek_v3

parallel:
  pp: 16
  dp: 64
  ep: 64
  layout: Ett|(tt|)*15,t|(tt|)*14,mL
  schedule: dualpipev  # hides the all-to-all
  shard: optimizer
  recompute: full

train:
  device: cuda
  steps: 10000
  seq_len: 4096
  micro_batch_size: 1
  global_batch_size: 4096
  eval_every: 1000

optim:
  lr: 2.2e-4
  warmup_steps: 2000

data:
  validation_fraction: 0.001

checkpoint:
  every: 500
