"""The models that a run can train, and the spec by which the trainer knows each."""
