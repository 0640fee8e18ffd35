# The shape of SmolLM2-135M, with random weights.
vocab_size: 49152
dim: 576
layers: 30
heads: 9
kv_heads: 3
ffn_dim: 1536
rope_theta: 100000
tie_embeddings: true
