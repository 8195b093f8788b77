"""Holds what Python programs call: a Kernel, and a Tuned model's layers."""
