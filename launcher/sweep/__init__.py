"""Many runs from one command: their jobs, the pools that run them, and their ranking."""
