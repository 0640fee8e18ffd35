# Continue a model from 8,192 tokens of context to 32,768, with YaRN, on HSDP with context parallelism.
# Attention stays inside a document, so the data must have long ones. It fits 8 GPUs of 40 GB.
#   torchrun --nproc-per-node 8 -m launcher recipe=long_context data.path=books/
defaults:
  - override /model: llama
  - override /data: files
  - override /mesh: hsdp_cp
  - override /recompute: selective

model:
  path: HuggingFaceTB/SmolLM2-135M
  rope_scaling:
    rope_type: yarn
    factor: 4.0
    original_max_position_embeddings: 8192
optim:
  lr: 5e-5
schedule:
  warmup: 50
train:
  steps: 1000
  seq_len: 32768
  global_batch: 16
eval:
  every: 100
