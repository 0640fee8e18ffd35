"""From documents to each step's sequences: validation splits, packing, epochs, streams and data mixes."""
