"""The built-in Llama-family decoder."""
