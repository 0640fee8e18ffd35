# cd docs/examples/research && python -m launcher focal.yaml mesh=fsdp_tp run.nproc=2
objective:
  name: custom
  target: my.py:focal
  args: {gamma: 2}
optim:
  name: custom
  target: torch.optim.SGD
  args: {momentum: 0.9}
  lr: 0.3
  weight_decay: 0.01
  groups:
    - {match: embed_tokens.*, lr_scale: 0.1}
train:
  freeze: [layers.0.*]
callbacks: [my.py:EmbeddingGradient]
