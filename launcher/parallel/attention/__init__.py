"""Causal attention inside packed documents, on one rank or around a ring of them."""
