"""What a run computes: the models, and what each tells the trainer about itself."""
