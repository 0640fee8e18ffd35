# cd docs/examples && python -m launcher --config-dir . model=my_model
kind: custom
target: my_model.py:MyModel
args:
  dim: 64
  layers: 2
  heads: 4
  context: ${train.seq_len}
