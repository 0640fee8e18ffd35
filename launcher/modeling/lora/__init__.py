"""LoRA training, and reading peft adapters."""
