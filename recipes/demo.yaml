# What scripts/demo runs: the tiny model on Python's own documentation, for about a minute on two cores.
defaults:
  - override /optim: muon

optim:
  lr: 6e-3
train:
  steps: 300
  seq_len: 128
eval:
  every: 100
log:
  every: 20
  sample: 300
