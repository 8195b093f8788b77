"""Stands in for cutgen/models/probes.py, whose copy takes this file's place in a package."""

from cutgen.models.probes import (
    ACTIVATIONS,
    PROJECTIONS,
    Block,
    Mlp,
    activate,
    ends_with_o_proj,
    epilogue_of,
    is_intercepted,
    is_linear,
    keeps_input,
    read_block,
    read_mlp,
    size_of,
)

__all__ = [
    "ACTIVATIONS",
    "PROJECTIONS",
    "Block",
    "Mlp",
    "activate",
    "ends_with_o_proj",
    "epilogue_of",
    "is_intercepted",
    "is_linear",
    "keeps_input",
    "read_block",
    "read_mlp",
    "size_of",
]
