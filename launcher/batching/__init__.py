"""From the sequences of a global batch to the micro-batches that a rank computes."""
