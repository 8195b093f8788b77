"""The members of `base.Family` that a family imports from here, unless it has its own."""

from collections.abc import Iterator, Mapping
from typing import Any

from cutgen.core.options import Option, Options
from cutgen.core.signature import Argument
from cutgen.core.spec import Problem, Spec
from cutgen.families.base import Case, Reader

OPTIONS: tuple[Option, ...] = ()
TENSOR_RATE = 1.0


def alternatives(options: Options, name: str) -> Iterator[Any]:
    return iter(())


def draw(spec: Spec, case: Case, argument: Argument, shape: Any, rng: Any) -> Any:
    return None


def arrange(spec: Spec, case: Case, arrays: Mapping[str, Any], rng: Any) -> None:
    pass


def bytes_moved(spec: Spec, problem: Problem, read: Reader) -> int | None:
    return None
