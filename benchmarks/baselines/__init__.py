"""Two simpler ways to test the same kernels, run against the same planted faults."""
