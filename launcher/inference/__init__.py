"""What is done with a finished run: export and sampling."""
