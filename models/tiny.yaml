# 0.8M parameters with the byte tokenizer: learns to spell in a minute on a laptop.
dim: 128
layers: 4
heads: 4
kv_heads: 2
ffn_dim: 384
tie_embeddings: true
