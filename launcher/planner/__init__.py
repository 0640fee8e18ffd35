"""Predicting the memory and speed of a run on each mesh, with no GPU and no weights."""
