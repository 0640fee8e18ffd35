"""Training transformers' causal language models."""
