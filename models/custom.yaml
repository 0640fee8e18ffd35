# Your own nn.Module. Set model.target to file.py:Name, and model.args to what its constructor takes.
kind: custom
