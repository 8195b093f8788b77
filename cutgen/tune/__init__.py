"""Holds the autotuner, which works on given shapes (`sweep`) or on every layer of a model (`model`)."""
