"""Stands in for cutgen/models/probes.py, whose copy takes this file's place in a package."""

from cutgen.models.probes import ACTIVATIONS, Block, Mlp, activate, is_intercepted, keeps_input, read_block, read_mlp

__all__ = ["ACTIVATIONS", "Block", "Mlp", "activate", "is_intercepted", "keeps_input", "read_block", "read_mlp"]
