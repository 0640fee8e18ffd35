# Fine-tune every weight of a chat model on `messages`, or on `prompt` and `completion` pairs.
# With its default model, it fits one GPU of 24 GB.
#   python -m launcher recipe=sft data.path=chats.jsonl model.path=OWNER/NAME
defaults:
  - override /model: hf
  - override /data: files
  - override /schedule: linear

model:
  path: HuggingFaceTB/SmolLM2-135M-Instruct
optim:
  weight_decay: 0.0
schedule:
  warmup: 5
train:
  epochs: ${unless_streamed:3}
  steps: 300  # for a stream, whose epoch is not known ahead
  seq_len: 2048
  min_epoch_steps: 20  # the batch is 16 sequences, or fewer for a small data set
eval:
  every: 100
