# The shape of Llama 3.1 70B, with random weights.
vocab_size: 128256
dim: 8192
layers: 80
heads: 64
kv_heads: 8
ffn_dim: 28672
rope_theta: 500000
rope_scaling:
  rope_type: llama3
  factor: 8.0
  low_freq_factor: 1.0
  high_freq_factor: 4.0
  original_max_position_embeddings: 8192
