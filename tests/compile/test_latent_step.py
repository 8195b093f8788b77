"""The planners take the strides with which a latent step lays its heads side by side, and its empty arguments."""

import ctypes

import pytest

from cutgen import models
from cutgen.core.signature import Tensor
from cutgen.core.spec import Problem
from cutgen.families import checking
from cutgen.families.pipeline import Builder
from cutgen.jit.artifact import PLANNER
from cutgen.jit.planner import DeviceFacts, Planner
from cutgen.models.step import step_of
from cutgen.models.step.recorder import signature_of
from tests.compile.test_planner import ACCEPTS, GIB, steps
from tests.configs import FP8_BLOCKS, LATENT, SMALL_LLAMA, write_model

PAGING = {"pages": 400, "page_size": 1, "max_pages": 400, "table_stride": 400}
PAGING |= dict.fromkeys(("page_stride", "token_stride", "head_stride"), 576)


@pytest.mark.parametrize(
    ("name", "tokens", "launches"),
    [("kv_a_proj_rope", 1, ["main", "norm"]), ("q_absorb", 1, ["main"]), ("v_absorb_e4m3_1x128", 301, ["main"])],
)
def test_no_operand_is_refused_or_copied(tmp_path, name, tokens, launches):
    config = SMALL_LLAMA | LATENT | {"q_lora_rank": None, "quantization_config": FP8_BLOCKS}
    step = step_of(models.plan(write_model(config, tmp_path)))
    call, node = step.calls[name], next(node for node in step.nodes(tokens) if node.operation == name)
    recipe = checking.check({**call.options, **call.cases(tokens)[0], "arch": "sm_90a"}).accepted()
    variables, tensors = PAGING | {"tokens": tokens, "sequences": 1}, []
    for index, place in enumerate(node.places.values(), 1):
        strides = (own.of(variables) for own in (place.row_stride, place.col_stride, place.batch_stride))
        tensors.append(Tensor(0 if place.source == "value" else index * 100 * GIB, *strides, place.value))
    problem = Problem.of(**{size: own.of(variables) for size, own in node.sizes.items()})
    facts = DeviceFacts(132, (0, *(132 // size for size in range(1, 9))), ctypes.cast(ACCEPTS, ctypes.c_void_p))
    planner = Planner(Builder().build(recipe).artifact.files[PLANNER])
    plan = planner.plan(signature_of(call.options), problem, tensors, recipe.launch, facts, (256, GIB))
    assert steps(plan) == launches
