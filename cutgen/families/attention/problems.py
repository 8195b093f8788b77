"""Attention's sizes. In a Problem, m and n are a sequence's most queries and keys, and k is K's head size."""

from collections.abc import Sequence

import numpy as np

from cutgen.core.dtypes import DTYPES
from cutgen.core.errors import Refused
from cutgen.core.options import Options
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.epilogue.expected import Reader
from cutgen.epilogue.rows.heads import USUAL_PAGE
from cutgen.families.attention.compute import MAX_TOKENS
from cutgen.families.attention.form import Form
from cutgen.families.requests import has_shape
from cutgen.families.shared_memory import ceil_div

Lengths = Sequence[tuple[int, int]]  # each sequence's queries and keys

MAX_BATCH = 1 << 15
_LATENT_HEADS = 16  # DeepSeek-V3's, on each of 8 GPUs


def _pairs(form: Form, queries: int, keys: int) -> int:
    """Returns how many pairs of query and key the mask lets through."""

    def up_to(end: int) -> int:
        rising = min(end, form.window or end)
        return rising * (rising + 1) // 2 + (end - rising) * rising

    return up_to(keys) - up_to(max(keys - queries, 0)) if form.causal else queries * keys


def problem_for(
    spec: Spec, lengths: Lengths, heads: int, kv_heads: int, page: int = USUAL_PAGE, spare: int = 0
) -> Problem:
    """Returns a batch's Problem. `spare` tokens, keys, pages and entries of the table belong to no sequence."""
    form = Form.of(spec)
    queries, keys = [pair[0] for pair in lengths], [pair[1] for pair in lengths]
    pages = [ceil_div(count, page) for count in keys]
    paged = {"page": page, "pages": sum(pages) + spare, "max_pages": max(pages, default=0) + spare}
    return Problem.of(
        m=max(queries, default=0),
        n=max(keys, default=0),
        k=form.head_dim,
        batch=len(lengths),
        heads=heads,
        kv_heads=kv_heads,
        tokens=sum(queries) + spare,
        pairs=sum(_pairs(form, *pair) for pair in lengths),
        **({"k_v": form.head_dim_v} if form.head_dim_v else {}),
        **(paged if form.paged else {"keys": sum(keys) + spare}),
    )


def problem_of(options: Options, spec: Spec) -> Problem | None:
    form = Form.of(spec)
    if "page_size" in options and not form.paged:
        raise Refused("--page-size describes a paged cache. Add --paged, or drop it.", "page_size")
    if not has_shape(options, "batch", "heads", "kv_heads", "page_size"):
        return None
    queries, keys, *dim = options["shape"]
    if dim not in ([], [form.head_dim]):
        raise Refused(
            f"attention's --shape is QUERIESxKEYS for one sequence, such as 4096x4096. A third size repeats "
            f"--head-dim, which is {form.head_dim}.",
            "shape",
        )
    batch, heads, page = options.get("batch", 1), options.get("heads", 32), options.get("page_size", USUAL_PAGE)
    kv_heads = options.get("kv_heads", 1 if form.mla else heads)
    if heads % kv_heads:
        raise Refused(f"--heads, {heads}, must be a multiple of --kv-heads, {kv_heads}.", "kv_heads")
    if batch > MAX_BATCH:
        raise Refused(f"a batch has at most {MAX_BATCH:,} sequences.", "batch")
    if max(queries, keys) * batch > MAX_TOKENS:
        raise Refused(f"a batch has at most {MAX_TOKENS:,} tokens.", "shape")
    return problem_for(spec, [(queries, keys)] * batch, heads, kv_heads, page)


def _serving(spec: Spec, queries: int, batch: int) -> Problem:
    if not Form.of(spec).paged:
        return problem_for(spec, [(4096, 4096)] * 4, 32, 32)
    return problem_for(spec, [(queries, 8192)] * batch, *(_LATENT_HEADS, 1) if Form.of(spec).mla else (32, 8))


def typical(spec: Spec, config: Config) -> Problem:
    """Returns a decode size. A 16-bit cache is as fast in a tile for several tokens, but an FP8 one is not."""
    return _serving(spec, 1 if Form.of(spec).fp8 else 8, 32)


def default_problem(recipe: Recipe) -> Problem:
    return _serving(recipe.spec, 1, 32) if recipe.config.tile[0] <= 64 else _serving(recipe.spec, 2048, 4)


def describe(problem: Problem) -> str:
    sizes = problem.to_json()
    heads = f"{sizes['heads']} heads"
    if sizes["kv_heads"] != sizes["heads"]:
        heads += f" on {sizes['kv_heads']}"
    pages = f", pages of {sizes['page']}" if "page" in sizes else ""
    values = f" with values of {sizes['k_v']}" if "k_v" in sizes else ""
    return f"{sizes['m']}x{sizes['n']}x{sizes['k']}{values}, batch {sizes['batch']}, {heads}{pages}"


def flops(problem: Problem) -> int:
    return 2 * problem["pairs"] * problem["heads"] * (problem["k"] + problem.to_json().get("k_v", problem["k"]))


def sequences(form: Form, problem: Problem, read: Reader) -> list[tuple[range, range]]:
    """Returns each sequence's rows of Q and of K, clamped as the kernel clamps them. Paged keys count from 0."""

    def spans(name: str, limit: int) -> list[range]:
        offsets = np.clip(read(name).ravel(), 0, limit).tolist()
        return list(map(range, offsets, offsets[1:]))

    if form.paged:
        limit = problem["page"] * problem["max_pages"] * (problem["pages"] > 0)
        keys = list(map(range, np.clip(read("lengths").ravel(), 0, limit).tolist()))
    else:
        keys = spans("k_offsets", problem["keys"])
    return list(zip(spans("q_offsets", problem["tokens"]), keys, strict=True))


def key_bytes(spec: Spec) -> int:
    """Returns the bytes of one head of one token in the cache."""
    return sum(Form.of(spec).caches.values()) * DTYPES[spec.b_dtype].size


def least_bytes(spec: Spec, problem: Problem, lengths: Lengths) -> int:
    """Returns the bytes of Q, of the output, and of the keys and values that some query sees."""
    form = Form.of(spec)
    live = sum(keys - form.first_seen(keys - queries) for queries, keys in lengths if queries)
    rows = sum(queries for queries, _ in lengths) * problem["heads"]
    of_row = form.head_dim * DTYPES[spec.dtype].size + form.value_dim * DTYPES[spec.out_dtype].size
    return rows * of_row + live * problem["kv_heads"] * key_bytes(spec)


def bytes_moved(spec: Spec, problem: Problem, read: Reader) -> int:
    return least_bytes(spec, problem, [(len(q), len(k)) for q, k in sequences(Form.of(spec), problem, read)])
