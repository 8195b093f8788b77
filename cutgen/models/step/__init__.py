"""Makes a model's whole step, from token ids to logits, as a graph of operations on named buffers."""

from cutgen.core.arch import HOPPER
from cutgen.core.errors import Refused
from cutgen.models.call import Call
from cutgen.models.layer import Plan
from cutgen.models.step.decoder import build
from cutgen.models.step.graph import Step

__all__ = ["NoStep", "Step", "calls_of", "step_of", "step_or_reason"]


class NoStep(Refused):
    """A model has no whole step. Its GEMMs can still be tuned and exported."""


def step_of(plan: Plan, arch: str = HOPPER.name) -> Step:
    """Returns the step of one GPU, or raises NoStep with what it could not compute exactly."""
    try:
        if arch != HOPPER.name:
            raise Refused(f"its attention needs Hopper, and the chip is {arch}.")
        return build(plan)
    except Refused as error:
        raise NoStep(f"{plan.name} has no whole step: {error}") from None


def step_or_reason(plan: Plan, arch: str = HOPPER.name) -> tuple[Step | None, str | None]:
    """Returns the step, or else why there is none. A list of shapes needs no reason."""
    try:
        return step_of(plan, arch), None
    except NoStep as error:
        return None, str(error) if plan.model else None


def calls_of(plan: Plan, step: Step | None) -> list[Call]:
    """Returns the model's layers, and then the operations that only its step has."""
    return [*plan.calls, *(call for call in (step.calls.values() if step else ()) if not call.is_layer)]
