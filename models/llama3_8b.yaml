# The shape of Llama 3.1 8B, with random weights.
vocab_size: 128256
dim: 4096
layers: 32
heads: 32
kv_heads: 8
ffn_dim: 14336
rope_theta: 500000
rope_scaling:
  rope_type: llama3
  factor: 8.0
  low_freq_factor: 1.0
  high_freq_factor: 4.0
  original_max_position_embeddings: 8192
