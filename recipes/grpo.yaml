# Online RL: sample several answers to each prompt, score them, and learn from the better ones.
# With its default model, it fits one GPU of 24 GB.
#   python -m launcher recipe=grpo data.path=prompts.jsonl 'objective.rewards=[final_number]'
# By LoRA, add lora.rank=16.
defaults:
  - override /model: hf
  - override /data: files
  - override /schedule: constant
  - override /objective: grpo

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
optim:
  weight_decay: 0.0
schedule:
  warmup: 3
train:
  steps: 300
  global_batch: 8  # prompts, each with objective.group_size samples
  seq_len: 2048
checkpointing:
  every: 50
eval:
  every: 25
log:
  every: 1
