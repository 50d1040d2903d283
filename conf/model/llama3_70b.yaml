# The published shape of Llama 3 70B.
num_layers: 80
hidden_size: 8192
num_heads: 64
num_kv_heads: 8
ffn_size: 28672
vocab_size: 128256
max_positions: 8192
rope:
  theta: 500000.0
