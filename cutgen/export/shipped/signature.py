"""Stands in for cutgen/core/signature.py, whose copy takes this file's place in a package."""

from cutgen.core.signature import Argument, Extent, Signature

__all__ = ["Argument", "Extent", "Signature"]
