# 161M parameters, of which a token uses 40M: the MoE of the CPU benchmark.
vocab_size: 32000
dim: 512
layers: 8
heads: 8
kv_heads: 4
experts: 16
active_experts: 2
expert_dim: 704
tie_embeddings: true
