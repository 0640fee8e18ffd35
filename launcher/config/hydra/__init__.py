"""From a command line and YAML to a `Config`. With the sweeper, the only code that knows Hydra."""
