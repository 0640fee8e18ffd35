# Pretrain the shape of Llama 3.1 8B on 64 GPUs of 80 GB: sharded inside a node, replicated across eight.
#   torchrun --nnodes 8 --nproc-per-node 8 ... -m launcher recipe=llama3_8b
defaults:
  - override /model: llama3_8b
  - override /data: hub
  - override /mesh: hsdp
  - override /precision: bf16
  - override /recompute: selective

data:
  path: HuggingFaceFW/fineweb-edu
  tokenizer: meta-llama/Llama-3.1-8B
  streaming: true
  stream_lanes: 64
optim:
  lr: 3e-4
schedule:
  warmup: 2000
train:
  steps: 50000
  seq_len: 8192
  global_batch: 512
  micro_batch: 1
  compile: true
eval:
  every: 1000
