# @package _global_
# The reference workload of docs/performance.md.
model:
  num_layers: 8
  hidden_size: 256
  num_heads: 8
  num_kv_heads: 4
  ffn_size: 768
  vocab_size: 8192

parallel:
  pp: 2
  layout: auto
  schedule: auto

train:
  steps: 20
  seq_len: 256
  micro_batch_size: 2
  global_batch_size: 16
  precision: fp32
  eval_every: 0

optim:
  lr: 1.0e-3

wandb:
  mode: disabled
