"""The optimisation ladder is a series of GEMM kernels, called rungs, each one idea beyond the last."""
