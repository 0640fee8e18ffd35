# Pretrain the shape of SmolLM2-135M on 2.6 billion tokens of streamed web text, on 8 GPUs of 40 GB.
#   torchrun --nproc-per-node 8 -m launcher recipe=pretrain
defaults:
  - override /model: smollm2_135m
  - override /data: hub
  - override /schedule: wsd

data:
  path: HuggingFaceFW/fineweb-edu
  tokenizer: HuggingFaceTB/SmolLM2-135M
  streaming: true
optim:
  lr: 3e-3
schedule:
  warmup: 200
train:
  steps: 5000
  seq_len: 2048
  global_batch: 256
eval:
  every: 500
