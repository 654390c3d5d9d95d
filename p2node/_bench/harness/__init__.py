"""What all benchmarks share: their command line, clusters, clocks, load and report."""
