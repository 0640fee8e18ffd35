"""The folders of runs and sweeps, on a disk or at a URL: their files, formats and locks."""
