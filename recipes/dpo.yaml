# Tune a chat model on examples with `prompt`, `chosen` and `rejected`, against its own initial weights.
# With its default model, it fits one GPU of 24 GB.
#   python -m launcher recipe=dpo data.path=pairs.jsonl model.path=OWNER/NAME
# By LoRA, add lora.rank=16.
defaults:
  - sft
  - _self_
  - override /objective: dpo
