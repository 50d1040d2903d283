# @package _global_
# bench_cpu with experts in every layer, at the same FLOPs per token.
defaults:
  - bench_cpu

model:
  moe:
    experts: 8
    top_k: 2
    ffn_size: 384
    balance_weight: 0.01
