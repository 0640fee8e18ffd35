"""Computations on one device: attention, matmuls, recurrences and the fused loss."""
