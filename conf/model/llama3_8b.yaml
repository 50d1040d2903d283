# The published shape of Llama 3 8B.
num_layers: 32
hidden_size: 4096
num_heads: 32
num_kv_heads: 8
ffn_size: 14336
vocab_size: 128256
max_positions: 8192
rope:
  theta: 500000.0
