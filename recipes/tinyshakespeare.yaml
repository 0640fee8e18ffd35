# The tiny model on the bytes of one long text, with its last tenth held out: a few minutes on two cores.
#   python -m launcher recipe=tinyshakespeare data.path=tinyshakespeare.txt
defaults:
  - override /data: files
  - override /optim: muon
  - override /schedule: wsd

data:
  path: tinyshakespeare.txt
  eval_fraction: 0.1
optim:
  lr: 6e-3
schedule:
  decay_fraction: 0.5
  final_ratio: 0.0
train:
  steps: 800
eval:
  every: 200
log:
  every: 50
  sample: 300
