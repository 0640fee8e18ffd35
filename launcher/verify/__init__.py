"""Checking that a mesh computes what one plain process does."""
