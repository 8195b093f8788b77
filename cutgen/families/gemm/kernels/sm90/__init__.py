"""What Hopper's GEMM kernels share: wgmma's rules, the configurations to choose from, and the cost model."""
