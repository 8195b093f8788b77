"""Patches a PyTorch model with kernels, and checks the patched model on real text."""
