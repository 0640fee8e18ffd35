"""Starting ranks, and passing signals on to them."""
