# The published shape of DeepSeek-V3, as it was pretrained: before YaRN stretched its context.
# The layout, or model.mtp_layers=1, adds its multi-token layer.
family: deepseek_v3
num_layers: 61
hidden_size: 7168
num_heads: 128
head_dim: 128
ffn_size: 18432
vocab_size: 129280
norm_eps: 1.0e-6
init_std: 0.006
max_positions: 4096
options:
  q_lora_rank: 1536
  kv_lora_rank: 512
  qk_rope_head_dim: 64
  v_head_dim: 128
moe:
  experts: 256
  top_k: 8
  ffn_size: 2048
  shared_ffn_size: 2048
  dense_layers: 3
  scale: 2.5
  groups: 8
  top_groups: 4
