"""Whole PyTorch models: patching one with kernels, and checking it on real text."""
