# Fine-tune a chat model by LoRA on every linear layer of its blocks. Checkpoints hold the adapters alone.
# With its default model, it fits one GPU of 24 GB.
#   python -m launcher recipe=lora data.path=chats.jsonl model.path=OWNER/NAME
defaults:
  - sft
  - _self_

lora:
  rank: 16
