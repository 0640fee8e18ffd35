# Fine-tune a chat model by LoRA on a base that is held in 4 bits. It needs bitsandbytes.
# With its default model, it fits one GPU of 24 GB, and so does a model of 8B parameters.
#   python -m launcher recipe=qlora data.path=chats.jsonl model.path=OWNER/NAME
defaults:
  - lora
  - override /recompute: full
  - _self_

lora:
  quantize: nf4
train:
  micro_batch: 1
