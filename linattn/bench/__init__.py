"""What `linattn-bench` runs: workloads, their timing, a device's limits and the tuner. Not public."""
