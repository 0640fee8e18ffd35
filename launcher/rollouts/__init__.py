"""The batches of online RL: sampling completions, scoring them, saving them and packing them."""
