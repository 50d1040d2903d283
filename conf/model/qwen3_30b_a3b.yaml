# The published shape of Qwen3-30B-A3B.
family: qwen3_moe
num_layers: 48
hidden_size: 2048
num_heads: 32
num_kv_heads: 4
head_dim: 128
ffn_size: 6144
vocab_size: 151936
norm_eps: 1.0e-6
max_positions: 40960
rope:
  theta: 1000000.0
moe:
  experts: 128
  top_k: 8
  ffn_size: 768
