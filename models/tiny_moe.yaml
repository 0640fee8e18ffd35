# 2.6M parameters with the byte tokenizer, of which a token uses 0.8M: `tiny` as a mixture of experts.
dim: 128
layers: 4
heads: 4
kv_heads: 2
experts: 8
active_experts: 2
expert_dim: 192
tie_embeddings: true
