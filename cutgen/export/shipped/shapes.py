"""Stands in for cutgen/core/shapes.py, whose copy takes this file's place in a package."""

from cutgen.core.shapes import Shape, infer_sizes, packed_strides, tensor_strides

__all__ = ["Shape", "infer_sizes", "packed_strides", "tensor_strides"]
