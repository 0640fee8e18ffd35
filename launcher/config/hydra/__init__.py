"""Composing a `Config` from a command line and YAML. Only this package and sweep/ import Hydra."""
