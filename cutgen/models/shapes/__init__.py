"""Plans a list of GEMM shapes: the user's own, a CUTLASS profiler's report or a file of PyTorch's TunableOp."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from cutgen import fp4
from cutgen.core.errors import Refused, quoted
from cutgen.core.options import parse_options
from cutgen.core.spellings import switch
from cutgen.models.layer import EPILOGUE_OPTIONS, SCHEME_OPTIONS, Layer, Names, Plan
from cutgen.models.schemes import Weights, four_bit_floats
from cutgen.models.shapes import plain, profiler, tunableop
from cutgen.models.shapes.cells import EXAMPLE, MAX_ROWS, OPTIONS, TOO_MANY, Unread, positive_int, refusing_at, sizes_of


def _name(cell: object) -> str:
    return " ".join("".join(c if c.isprintable() else " " for c in str(cell or "")).split())


def _layer(row: Mapping[str, Any], dtype: str | None) -> Layer:
    sizes = {**(sizes_of(row["shape"]) if "shape" in row else {}), **row}
    if missing := [axis.upper() for axis in "nk" if axis not in sizes]:
        raise Refused(f"there is no {missing[0]}.")
    if positive_int(row.get("batch", 1), "batch") != 1:
        raise Refused(
            "a tuned layer has one weight and no batch. Call the column m if it counts rows, or use `cutgen sweep`."
        )
    n, k, listed = positive_int(sizes["n"], "N"), positive_int(sizes["k"], "K"), sizes.get("m", [])
    given = {name: row[name] for name in OPTIONS if name in row and str(row[name]).lower() not in ("none", "n/a", "-")}
    options, quantised = {"dtype": "bf16", **given}, None
    if dtype:
        options = {name: value for name, value in options.items() if name in ("accumulate", *EPILOGUE_OPTIONS)}
        options["dtype"] = dtype
    elif row.get("scales") and not any(name in options for name in SCHEME_OPTIONS):  # a scheme with no kernels
        b_dtype, own = str(options.pop("b_dtype", options["dtype"])), str(options["dtype"])
        served = options.get("out_dtype", "bf16")
        options["dtype"] = served
        quantised = Weights(b_dtype, str(row["scales"]), own if own != served else None)
        if (
            b_dtype in fp4.GROUP_SIZES
            and own == served
            and (usual := four_bit_floats(b_dtype)).scales == quantised.scales
        ):
            quantised = usual  # its type implies its scales
    parsed = parse_options(options)
    options |= {name: parsed[name] for name in parsed if name != "input"}
    options["dtype"] = parsed.get("dtype", "bf16")
    options["input"] = [":".join(filter(None, parts)) for parts in parsed.get("input", ())]
    if row.get("scales") and not dtype and not quantised:
        scheme = {name: options.pop(name) for name in SCHEME_OPTIONS if name in options}
        quantised = Weights(options.get("b_dtype", options["dtype"]), str(row["scales"]), options=scheme)
    if bool(row.get("runs_in")) != ("top_k" in row):
        raise Refused("runs_in names an expert layer's call, and top_k counts a token's experts. Give both or neither.")
    try:
        is_sparse = switch(row.get("sparse", False)) and not dtype
    except ValueError:
        raise Refused(f"sparse is {quoted(row['sparse'])}, but must be true, for a 2:4 weight, or false.") from None
    if is_sparse and (positive_int(row.get("groups", 1), "groups") > 1 or "all_experts" in row):
        raise Refused("there are no sparse kernels for experts. Leave sparse out, to tune them dense.")
    layer = Layer(
        name=_name(row.get("name")) or f"{n}x{k}",
        n=n,
        k=k,
        count=positive_int(row.get("count", 1), "count"),
        options=options,
        groups=positive_int(row.get("groups", 1), "groups"),
        quantised=quantised,
        m=tuple(positive_int(m, "M") for m in (listed if isinstance(listed, list) else [listed])),
        top_k=positive_int(row["top_k"], "top_k") if "top_k" in row else None,
        runs_in=_name(row.get("runs_in")) or None,
        is_sparse=is_sparse,
        all_experts=positive_int(row["all_experts"], "all_experts") if "all_experts" in row else None,
    )
    if layer.all_experts and (not layer.runs_in or layer.all_experts < layer.groups):
        raise Refused("all_experts counts an expert layer's experts on all GPUs. Give runs_in, and no more groups.")
    if layer.fused.gated and n % 2:
        raise Refused(f"N counts both gate and up, so it must be even, and {n} is not.")
    return layer


def _merged(layers: list[Layer]) -> list[Layer]:
    """Merges rows that differ only in M, adds up the counts of repeated rows, and makes the names distinct."""
    groups: dict[str, list[Layer]] = {}
    for layer in layers:
        groups.setdefault(repr(replace(layer, m=(), count=1)), []).append(layer)
    merged = []
    unique = Names(layer.runs_in for layer in layers if layer.runs_in)  # a call is tuned under its own name
    for same in groups.values():
        counts: Counter[tuple[int, ...]] = Counter()
        for layer in same:
            counts[layer.m] += layer.count
        sizes = tuple(sorted({m for ms in counts for m in ms}))
        merged.append(replace(same[0], name=unique.take(same[0].name), count=max(counts.values()), m=sizes))
    return merged


def read_shapes(path: Path, text: str, dtype: str | None) -> Plan:
    layers: list[Layer] = []
    unread = Unread()
    try:
        if profiler.is_report(text):
            rows, fix = profiler.rows(text, dtype, unread), profiler.HOW_TO_RECORD
        elif tunableop.is_record(text):
            rows, fix = tunableop.rows(text, dtype, unread), tunableop.HOW_TO_RECORD
        else:
            rows, fix = plain.rows(text, unread), EXAMPLE
        for where, row in rows:
            with refusing_at(where):
                layers.append(_layer(row, dtype))
            if len(layers) > MAX_ROWS:
                raise Refused(TOO_MANY)
        if not layers and unread.reasons:
            raise Refused(" ".join(["none of its rows can be planned.", *unread.notes]))
        if not layers:
            raise Refused(" ".join(["it lists no shapes.", *unread.notes, fix]))
    except Refused as error:
        raise Refused(f"{path}: {error}") from None
    return Plan(path.stem, None, 1, _merged(layers), unread.notes)
