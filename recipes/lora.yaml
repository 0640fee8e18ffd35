# Fine-tune a chat model by LoRA on every linear layer of its blocks. Checkpoints hold the adapters alone.
#   python -m launcher recipe=lora data.path=chats.jsonl model.path=OWNER/NAME
defaults:
  - sft
  - _self_

lora:
  rank: 16
optim:
  lr: 1e-3
