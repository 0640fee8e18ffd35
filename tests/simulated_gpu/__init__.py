"""Simulated GPUs: torch's CPU build gets devices whose type is `cuda`, with NCCL's rules over gloo.

Nothing of meshlaunch is patched, so it takes its CUDA branches. docs/simulated-gpus.md has the rules, where
each comes from, and what a simulation cannot see.
"""
