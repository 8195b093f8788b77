"""A sparse recipe's source text."""

from cutgen.core.dtypes import DTYPES
from cutgen.core.options import show
from cutgen.core.spec import Config, Recipe, Spec
from cutgen.families import gemm
from cutgen.families.gemm import hopper
from cutgen.families.gemm.source import spec_context
from cutgen.families.sources import digest, render_source
from cutgen.families.sparse import tiles
from cutgen.families.sparse.choose import options_of
from cutgen.families.sparse.compute import signature
from cutgen.jit.render import Source


def default_name(recipe: Recipe) -> str:
    return f"sparse_{recipe.spec.dtype}_{show(recipe.config.tile)}_{digest(options_of(recipe))}"


def _instructions(spec: Spec, config: Config) -> dict[str, str]:
    """CuTe's wrappers, by the names that the source gives them. The weights' type comes first."""
    types = "F32" + "".join(name.upper().replace("FP", "F") for name in (spec.b_dtype, spec.dtype))
    if DTYPES[spec.dtype].bits == 8:
        return {"Instruction": f"GMMA_64x{config.tile[1]}x64_{types}_SS_TN<>"}
    return {
        name: f"GMMA_64x{config.tile[1]}x32_{types}_SS<kK, kK, kPlus, kPlus, gmma::SparseSel::{selector}>"
        for name, selector in (("First", "Zero"), ("Second", "One"))
    }


def _constants(spec: Spec, config: Config) -> list[str]:
    if hopper.is_split(config):
        return [f"int kBlocksPerSm = {tiles.blocks_per_sm(spec, config)}"]
    return [
        f"int kClusterM = {config.cluster[0]}, kClusterN = {config.cluster[1]}",
        f"int kStoreBuffers = {tiles.store_buffers(spec, config, config.stages)}",
        "bool kPingpong = false, kSwap = true",
    ]


def source(recipe: Recipe) -> Source:
    spec, config = recipe.spec, recipe.config
    summary = (
        f"A GEMM of {spec.dtype} by a 2:4 sparse {spec.b_dtype} weight for {config.arch}, stored as {spec.out_dtype}:"
    )
    context = {
        "summary": summary,
        "formula": gemm.formula(spec),
        **spec_context(spec),
        "read_layouts": ["row_major", "col_major"],
        "fused": False,
        "macros": hopper.macros(config),
        "kernel": "Split" if hopper.is_split(config) else "Persistent",
        "constants": _constants(spec, config),
        "instructions": _instructions(spec, config),
    }
    return render_source("sparse/kernel.cu.j2", recipe, options_of(recipe), signature(spec), context)
