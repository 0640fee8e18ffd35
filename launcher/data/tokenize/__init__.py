"""Turning records into tokens and labels, and keeping those in the cache."""
