"""From the `objective` group to an objective."""

from importlib import import_module

from launcher.config.schema import Config
from launcher.objectives.base import Objective


def build_objective(config: Config) -> Objective:
    module, _, name = config.objective.kind.implementation.partition(":")
    return getattr(import_module(f"launcher.objectives.{module}"), name)(config)
