"""Holds everything that touches the GPU. Nothing else imports cuda-python."""
