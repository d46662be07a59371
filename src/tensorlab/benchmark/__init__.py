"""What `tensorlab bench` runs: workloads, each timed beside its peers on the same machine."""
