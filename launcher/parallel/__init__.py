"""Where a run is computed: processes, the mesh, and one file for each way to split the work."""
