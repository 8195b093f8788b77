"""Times cutgen against cuBLAS on standard shapes. Run `python -m benchmarks`; docs/benchmarks.md has the method."""
