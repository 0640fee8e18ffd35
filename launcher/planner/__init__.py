"""What a run would need on each mesh, worked out with no GPU and no weights."""
