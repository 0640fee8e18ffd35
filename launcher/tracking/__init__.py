"""Measuring a run, logging its metrics, and reporting on runs and sweeps."""
