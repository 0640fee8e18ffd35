"""Building a run, the loop and the step."""
