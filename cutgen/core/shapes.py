"""Matches arrays' shapes to a Signature. It needs only signature.py, so that an exported package can hold a copy."""

from collections.abc import Mapping, Sequence

from .signature import Argument, Signature, Sizes

Shape = tuple[int, ...]


class Mismatch(ValueError):
    pass


def infer_sizes(
    signature: Signature, shapes: Mapping[str, Shape], keywords: Mapping[str, int]
) -> tuple[dict[str, int], bool]:
    """Returns the sizes, and whether the call is a batch. The first argument that shows a size decides it."""
    sizes = dict(keywords)
    batches: list[int] = []
    unknown = {name for name, default in signature.keywords if default == 0 and not sizes.get(name)}
    for argument in sorted(signature.arguments, key=signature.only_adds_sizes):
        shown = {extent.size for extent in argument.axes if extent.size and extent.group == 1 and not extent.less}
        new, is_late = (shown - sizes.keys()) | (shown & unknown), signature.only_adds_sizes(argument)
        if not argument.axes or argument.name not in shapes or (is_late and not new):
            continue
        shape, rank = shapes[argument.name], len(argument.axes)
        is_batched = signature.batched and not (is_late and argument.stack)
        if len(shape) not in (rank, rank + is_batched):
            wanted = f"{argument.extents} or a batch" if is_batched else argument.extents
            raise Mismatch(f"{argument.name} has shape {shape}, but must be {wanted}.")
        batches += () if is_late else shape[:-rank]
        for extent, length in zip(argument.axes, shape[-rank:], strict=True):
            if extent.size in new and extent.group == 1:
                sizes[extent.size] = (length - extent.plus) // extent.times * extent.divisor
                new, unknown = new - {extent.size}, unknown - {extent.size}
    sizes.setdefault("batch", next((batch for batch in batches if batch != 1), 1))
    for argument in signature.outputs:
        if (cols := argument.cols) and (cols.less or cols.plus < 0) and cols.of(sizes) < 0:
            own = ", ".join(f"{name.upper()} is {sizes[name]}" for name in (cols.size, *(cols.less or ())[:1]))
            raise Mismatch(f"{argument.name} has {argument.cols} columns, which is negative: {own}.")
    return sizes, bool(batches)


def accepted_shapes(argument: Argument, sizes: Sizes, is_batch: bool) -> list[Shape]:
    """Returns the shapes that an argument may have. A call allocates an output with the first."""
    if argument.stack or argument.inner or not argument.axes:
        return [tuple(extent.of(sizes) for extent in argument.axes)]
    matrix = argument.shape(sizes)
    if argument.is_flat:
        own: list[Shape] = [(sizes["batch"], matrix[0])] if is_batch else []
        return own if own and argument.role == "output" else [*own, matrix[:1]]
    stacked: list[Shape] = [(sizes["batch"], *matrix)] if is_batch else []
    vector = [] if argument.rows and argument.cols else [(matrix[0] * matrix[1],)]
    if argument.role == "output":
        return stacked or [matrix, *vector]
    return [*vector, matrix, *stacked, (1, *matrix)] if is_batch else [*vector, matrix]


def check_shape(argument: Argument, shape: Shape, sizes: Sizes, is_batch: bool) -> None:
    if not argument.axes:
        if any(length != 1 for length in shape):
            raise Mismatch(f"{argument.name} is a scalar, but has shape {shape}.")
    elif shape not in (accepted := accepted_shapes(argument, sizes, is_batch)):
        is_linear = argument.role == "weight" and len(argument.axes) == 2
        shapes = " or ".join(map(str, dict.fromkeys(accepted)))
        hint = " A Linear's weight goes in as weight.T." if is_linear else ""
        raise Mismatch(f"{argument.name} has shape {shape}, but must be {argument.extents}: {shapes}.{hint}")


def packed_strides(argument: Argument, shape: Shape) -> Shape:
    """Returns the strides of an array of an accepted shape that has no gaps, in the argument's order."""
    order = list(range(len(shape)))
    if argument.rows and argument.cols and not argument.row_major:
        rows = len(shape) - 2 - bool(argument.inner)
        order[rows : rows + 2] = rows + 1, rows
    strides, stride = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis], stride = stride, stride * shape[axis]
    return tuple(strides)


def tensor_strides(argument: Argument, shape: Shape, strides: Sequence[int]) -> tuple[int, int, int]:
    """Returns the row, column and stack strides of an array of an accepted shape."""
    own = [stride if length > 1 else 0 for length, stride in zip(shape, strides, strict=True)]
    if argument.inner and own.pop() != 1 and shape[-1] > 1 and all(shape):
        raise Mismatch(f"{argument.name}'s last axis must be contiguous. Pass a copy.")
    if argument.is_flat:
        own.append(0)
    if len(own) + bool(argument.inner) > len(argument.axes):  # a vector written as a matrix, or a batch
        stack, rows, cols = [0, 0, 0, *own][-3:]
    else:
        stack, rows, cols = (own.pop(0) if axis else 0 for axis in (argument.stack, argument.rows, argument.cols))
    return rows, cols, stack
