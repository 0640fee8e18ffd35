"""From documents to the rows of each step: packing, epochs, streams and mixtures."""
