"""Every Hopper kernel of the catalog against the reference."""

import random

import pytest

from cutgen.core.spec import Launch, Problem
from cutgen.families.base import Case
from cutgen.families.gemm.form import Form
from cutgen.gpu.kernel import LoadedKernel, find_device
from cutgen.gpu.samples import Sample
from cutgen.gpu.verify import run_sample, verify
from cutgen.gpu.worker import progress
from tests import catalog, new_step


@pytest.mark.parametrize("name", [name for name in catalog.VALID if name.startswith(("builder", "cute"))])
def test_verifies(built, worker, name):
    kernel = built(name)
    problem = Problem.gemm(1800, 2200, 200)
    result = worker.call(verify, kernel.artifact, problem)
    assert result.cases > 15
    assert result.cosine > (0.995 if Form.of(kernel.spec).scale_out else 0.9999)  # e5m2 has 3 significant bits


def run_random_cases(artifact, count):
    """Random sizes, placements and launch choices. Returns how many elements were checked."""
    rng, elements = random.Random(artifact.key), 0
    device = find_device(artifact)
    with device.current():
        kernel = LoadedKernel(artifact, device)
        for seed in range(count):
            m, n, k = (rng.choice([rng.randint(1, top), 8 * rng.randint(1, top // 8)]) for top in (500, 400, 1500))
            problem = Problem.gemm(m, 2 * n, k, rng.choice([1, 1, 2]))
            case = Case(problem, rng.random() < 0.5, rng.choice(["packed", "padded", "unaligned"]), rng.random() < 0.5)
            launch = Launch(
                **{name: rng.choice([None, *values[:8]]) for name, values in artifact.supports.items()}
                | {"pdl": rng.choice(artifact.supports["pdl"])}
            )
            sample = Sample(artifact.recipe.spec, case, seed)
            progress(f"{sample} with {launch}")
            elements += sample.judge(run_sample(kernel, sample, launch)).elements
    return elements


@pytest.mark.parametrize(
    "name",
    [
        *("builder_default", "builder_stream_k", "builder_swapped", "builder_fp16_sums"),
        *("builder_blocks", "builder_blocks_of_b", "builder_fp8_plain", "builder_int8_zeros", "builder_plain"),
        *("cute_default", "cute_bias_gelu", "cute_residual", "cute_swiglu", "cute_decode", "cute_decode_crc"),
        *("cute_decode_interleaved", "cute_decode_tf32", "cute_wide_residual", "cute_blocks_twice"),
        *(
            "cute_resident_gate",
            "cute_resident_residual",
            "cute_resident_every_input",
            "cute_side_by_side",
            "cute_tall",
        ),
        *("cute_blocks", "cute_blocks_swiglu", "cute_stages", "cute_layer_norm", "cute_rms_norm", "cute_decode_blocks"),
        *("cute_decode_blocks_swiglu", "cute_decode_int8", "cute_decode_stages"),
    ],
)
def test_random_shapes_and_launches(built, worker, name):
    assert worker.call(run_random_cases, built(name).artifact, 12) > 0


@pytest.mark.parametrize("name", ["builder_default", "cute_default"])
@pytest.mark.parametrize(("raster", "swizzle"), [("m", 1), ("m", 8), ("n", 2), ("n", 4)])
def test_every_tile_order_covers_the_output(built, worker, name, raster, swizzle):
    artifact = built(name).with_options(raster=raster, swizzle=swizzle).artifact
    assert worker.call(verify, artifact, Problem.gemm(2900, 2824, 64, 2)).cosine > 0.9999


@pytest.mark.parametrize("name", ["builder_default", "cute_default", "cute_decode"])
def test_gpt2_vocabulary(built, worker, name):
    assert worker.call(verify, built(name).artifact, Problem.gemm(130, 50257, 768)).cosine > 0.9999


@pytest.mark.parametrize("kernel", new_step.KERNELS)
def test_a_new_step_needs_no_change_to_a_kernel(worker, kernel):
    assert worker.call(verify, new_step.doubling(kernel)).cosine > 0.9999
