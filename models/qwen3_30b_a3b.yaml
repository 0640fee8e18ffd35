# The shape of Qwen3-30B-A3B: 30.5B parameters, of which a token uses 3.3B.
vocab_size: 151936
dim: 2048
layers: 48
heads: 32
kv_heads: 4
head_dim: 128
experts: 128
active_experts: 8
expert_dim: 768
norm_eps: 1e-6
rope_theta: 1000000
qk_norm: true
