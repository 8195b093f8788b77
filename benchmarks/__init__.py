"""cutgen against cuBLAS on the standard shapes. Run `python -m benchmarks`; docs/benchmarks.md has the method."""
