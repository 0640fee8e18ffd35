# Pretrain the shape of Llama 3.1 70B on 512 GPUs of 80 GB: tensor parallel inside a node, sharded across 64.
#   torchrun --nnodes 64 --nproc-per-node 8 ... -m launcher recipe=llama3_70b
defaults:
  - override /model: llama3_70b
  - override /data: hub
  - override /mesh: fsdp_tp
  - override /precision: bf16
  - override /recompute: selective

mesh:
  tp: 8
fsdp:
  reshard_after_forward: false  # gathers the weights once a step, and not for each of 16 micro-batches
data:
  path: HuggingFaceFW/fineweb-edu
  tokenizer: meta-llama/Llama-3.1-70B
  streaming: true
  stream_lanes: 512
optim:
  lr: 1.5e-4
schedule:
  warmup: 2000
train:
  steps: 100000
  seq_len: 8192
  global_batch: 1024
  micro_batch: 1
  compile: true
eval:
  every: 1000
