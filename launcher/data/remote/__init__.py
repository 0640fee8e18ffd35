"""Finding and downloading the files of models and tokenizers, on the hub or at a URL."""
