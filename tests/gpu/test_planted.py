"""The verifier fails kernels that are wrong, and the worker survives those that fault or hang."""

from dataclasses import replace

import pytest

from cutgen.core.errors import KernelFailed, KernelHung, WrongResult
from cutgen.core.spec import Problem
from cutgen.families import family
from cutgen.families.pipeline import Builder
from cutgen.gpu.kernel import LoadedKernel
from cutgen.gpu.verify import verify, verify_cases
from cutgen.gpu.worker import Worker
from cutgen.jit.planner import Clear
from tests import catalog
from tests.gpu.broken import FAULT, HANG, with_main

pytestmark = pytest.mark.unsanitized

ACCUMULATORS = {"fp32": "cute_bias_gelu", "fp16": "builder_fp16_sums"}

# The macro renames every later use of the fence, and leaves only its barrier.
WITHOUT_FENCE = """#ifdef __CUDACC__
#include <cutgen/sm90/pipeline.cuh>
namespace cutgen::sm90 { CUTGEN_DEVICE void only_sync() { __syncwarp(); } }
#define finish_reading_stage only_sync
#endif
"""


class DropsAKTile(LoadedKernel):
    def plan(self, problem, *rest, **keywords):
        k = problem["k"]
        return super().plan(Problem.of(**problem.to_json() | {"k": k - 16 if k > 1024 else k}), *rest, **keywords)


class ZeroesTwoBytes(LoadedKernel):
    """After the real steps, zeroes one element this far from the start of the output."""

    distance = 0

    def plan(self, problem, tensors, workspace=(0, 0), launch=None):
        plan = super().plan(problem, tensors, workspace, launch)
        return replace(plan, steps=(*plan.steps, Clear(tensors[2].address + self.distance - workspace[0], 2)))


class WritesOutOfBounds(ZeroesTwoBytes):
    distance = -2


@pytest.mark.parametrize("accumulator", ACCUMULATORS)
@pytest.mark.parametrize(
    ("fault", "complaint"),
    [(DropsAKTile, "x4104"), (ZeroesTwoBytes, "1 of .* row 0, column 0"), (WritesOutOfBounds, "outside the output")],
)
def test_planted_fault_is_caught(built, device, accumulator, fault, complaint):
    with device.current(), pytest.raises(WrongResult, match=complaint):
        verify_cases(fault(built(ACCUMULATORS[accumulator]).artifact, device))


@pytest.mark.parametrize("accumulator", ACCUMULATORS)
def test_bias_on_the_wrong_axis_is_caught(built, device, accumulator):
    right, wrong = (
        built(ACCUMULATORS[accumulator]).artifact,
        built(f"{catalog.VALID[ACCUMULATORS[accumulator]]} --input bias:m").artifact,
    )

    class AlongRows(LoadedKernel):
        def plan(self, problem, tensors, *rest, **keywords):
            bias = tensors[3]._replace(row_stride=1, col_stride=0)
            return super().plan(problem, [*tensors[:3], bias], *rest, **keywords)

    with device.current(), pytest.raises(WrongResult, match="elements are wrong"):
        verify_cases(AlongRows(replace(right, files=wrong.files), device))


def test_worker_outlives_a_fault_and_a_hang(built):
    good = built("cute_decode").artifact
    with Worker(timeout=4) as worker:
        with pytest.raises(KernelFailed, match=r"while verifying .*CUDA_ERROR_ILLEGAL_ADDRESS"):
            worker.call(verify, with_main(good, FAULT))
        with pytest.raises(KernelHung, match="while verifying"):
            worker.call(verify, with_main(good, HANG))
        assert worker.call(verify, good).cosine > 0.9999


def test_attention_without_its_proxy_fence_is_caught(worker):
    recipe = catalog.recipe("--family attention --paged --shape 1x8192 --batch 32 --kv-heads 8")
    kind = family("attention")
    source = kind.source(recipe)
    text = WITHOUT_FENCE + source.text
    artifact = Builder().build_source(recipe, "unfenced", replace(source, text=text), kind.supports(recipe)).artifact
    with pytest.raises(WrongResult, match="has a race"):
        worker.call(verify, artifact)


def test_a_weight_that_is_read_before_the_wait_is_caught(built, worker):
    recipe = built("cute_decode").artifact.recipe
    kind, promise = (
        family("gemm"),
        "cutgen_launch own = *launch;\n  own.constant_b = 1;\n  cutgen::Planner planner(own,",
    )
    source = kind.source(recipe)
    text = source.text.replace("cutgen::Planner planner(*launch,", promise)
    artifact = Builder().build_source(recipe, "hasty", replace(source, text=text), kind.supports(recipe)).artifact
    with pytest.raises(WrongResult, match=r"wrote its inputs late\.$"):
        worker.call(verify, artifact)
