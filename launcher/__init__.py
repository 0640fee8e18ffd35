"""Train language models on any device mesh, with the same result on each."""
