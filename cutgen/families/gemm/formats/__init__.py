"""The ways in which a GEMM's weight is stored. Each is one class here, and one header in formats/."""
