"""The state of a run: saving it, and resuming from it."""
