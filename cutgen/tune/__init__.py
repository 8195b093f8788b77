"""Races kernels: on given shapes (`sweep`), or on every layer of a model (`model`)."""
