"""The one place that states the version. The package's metadata is built from it."""

__version__ = "0.2.0"
