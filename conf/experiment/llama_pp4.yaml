# @package _global_
# A small Llama on four pipeline ranks, two virtual stages each. It needs no GPU and no download.
model:
  num_kv_heads: 2
  init_std: 0.06  # the usual 0.02 suits wider models

parallel:
  pp: 4
  layout: Et|(t|)*6tL
  schedule: 1f1b

train:
  steps: 300
  seq_len: 64
  micro_batch_size: 4
  global_batch_size: 16
  eval_every: 100

checkpoint:
  every: 100
