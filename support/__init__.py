"""What the tests, the benchmarks and the starters' training share."""
