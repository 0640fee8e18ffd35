"""The data pipeline, from files and datasets to the token sequences of each step."""
