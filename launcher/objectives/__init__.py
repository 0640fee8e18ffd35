"""What a run minimises. Each objective is one module, and base.py says what it must provide."""
