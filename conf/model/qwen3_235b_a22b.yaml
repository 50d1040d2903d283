# The published shape of Qwen3-235B-A22B.
family: qwen3_moe
num_layers: 94
hidden_size: 4096
num_heads: 64
num_kv_heads: 4
head_dim: 128
ffn_size: 12288
vocab_size: 151936
norm_eps: 1.0e-6
max_positions: 40960
rope:
  theta: 1000000.0
moe:
  experts: 128
  top_k: 8
  ffn_size: 1536
