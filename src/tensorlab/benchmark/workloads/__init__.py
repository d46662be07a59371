"""One module for each family of workloads. Each is found by its `WORKLOADS` list."""
