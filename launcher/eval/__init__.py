"""Benchmarks, run through lm-eval."""
