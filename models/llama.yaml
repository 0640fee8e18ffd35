# The built-in decoder, in the shape of model.path or of the keys that you set.
kind: llama
