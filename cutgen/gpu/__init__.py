"""Everything that touches the GPU. Nothing else imports cuda-python."""
