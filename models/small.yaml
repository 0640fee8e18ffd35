# 40M parameters: the shape of the CPU benchmark.
vocab_size: 32000
dim: 512
layers: 8
heads: 8
kv_heads: 4
ffn_dim: 1408
tie_embeddings: true
