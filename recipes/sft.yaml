# Fine-tune every weight of a chat model on `messages`, or on `prompt` and `completion` rows.
# With its default model, it fits one GPU of 24 GB.
#   python -m launcher recipe=sft data.path=chats.jsonl model.path=OWNER/NAME
defaults:
  - override /model: hf
  - override /data: files
  - override /schedule: linear

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
data:
  packing: fit
optim:
  lr: 1e-4  # for a model this small; 1e-5 is usual at 8B
  weight_decay: 0.0
schedule:
  warmup: 5
train:
  epochs: ${unless_streamed:3}
  steps: 300  # for a stream, whose epoch is not known ahead
  seq_len: 2048
  global_batch: 16
eval:
  every: 100
