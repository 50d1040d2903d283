# @package _global_
# A small mixture of experts on two pipeline stages, each with its experts split over two ranks.
# It needs no GPU and no download.
model:
  family: qwen3_moe
  num_kv_heads: 2
  init_std: 0.06  # the usual 0.02 suits wider models
  moe:
    experts: 8
    top_k: 2
    ffn_size: 96
    dense_layers: 1

parallel:
  pp: 2
  dp: 2
  ep: 2
  layout: Ett|ttL
  schedule: 1f1b

train:
  steps: 400
  seq_len: 64
  micro_batch_size: 4
  global_batch_size: 16
  eval_every: 100

checkpoint:
  every: 100
