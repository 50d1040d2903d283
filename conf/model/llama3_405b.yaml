# The published shape of Llama 3 405B.
num_layers: 126
hidden_size: 16384
num_heads: 128
num_kv_heads: 8
ffn_size: 53248
vocab_size: 128256
max_positions: 8192
rope:
  theta: 500000.0
