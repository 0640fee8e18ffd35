# The shape of Llama 3.2 1B, with random weights.
vocab_size: 128256
dim: 2048
layers: 16
heads: 32
kv_heads: 8
ffn_dim: 8192
tie_embeddings: true
rope_theta: 500000
rope_scaling:
  rope_type: llama3
  factor: 32.0
  low_freq_factor: 1.0
  high_freq_factor: 4.0
  original_max_position_embeddings: 8192
