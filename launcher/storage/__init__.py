"""The folders of runs and sweeps: their files and their locks."""
