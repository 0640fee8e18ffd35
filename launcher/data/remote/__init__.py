"""Data and models on servers: the hub, and any fsspec URL."""
