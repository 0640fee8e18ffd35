# One of transformers' causal language models. Set model.path to a hub name or a folder.
kind: hf
