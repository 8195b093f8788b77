"""What the rest of cutgen asks of a kind of kernel."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from cutgen.core.options import Option, Options
from cutgen.core.signature import Argument, Signature
from cutgen.core.spec import Problem, Recipe, Spec
from cutgen.epilogue.bounds import Bounds
from cutgen.families.peers import Baseline
from cutgen.jit.render import Source

# The values to try for some Config and Launch options. None stands for `auto`.
Choices = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Finding:
    rule: str
    message: str
    options: tuple[str, ...] = ()  # those whose change could mend it, likeliest first


def faults_of(problems: Sequence[Finding], warnings: Sequence[Finding]) -> list[Finding]:
    """What keeps a kernel from being worth building: a broken rule, or else a spill."""
    return list(problems) or [warning for warning in warnings if warning.rule == "spills"]


@dataclass
class Assessment:
    """What the rules predict of one recipe. The figures mean something only without problems."""

    problems: list[Finding] = field(default_factory=list)
    warnings: list[Finding] = field(default_factory=list)
    smem_bytes: int = 0
    accumulator_registers: int = 0

    def require(self, holds: object, rule: str, message: str, *options: str) -> bool:
        if not holds:
            self.problems.append(Finding(rule, message, options))
        return bool(holds)

    def warn(self, rule: str, message: str, *options: str) -> None:
        self.warnings.append(Finding(rule, message, options))

    @property
    def faults(self) -> list[Finding]:
        return faults_of(self.problems, self.warnings)

    @property
    def spills(self) -> bool:
        return any(warning.rule == "spills" for warning in self.warnings)


@dataclass(frozen=True)
class Space:
    """What is worth racing on one Problem, likeliest winners first, and why each other combination is not."""

    recipes: list[Recipe]
    pruned: list[Finding]


@dataclass(frozen=True)
class Case:
    """One verification run."""

    problem: Problem
    integers: bool = False  # small whole numbers, whose sums are exact
    placement: str = "packed"  # or padded (aligned, with gaps), or unaligned (one element in, odd strides)
    shared_weight: bool = False  # one weight for the whole batch
    in_place: bool = False  # the output overwrites a matrix input
    scalars: str = "values"  # or pointers, or zeros (with NaN in whatever they switch off)
    aliases: tuple[tuple[str, str], ...] = ()  # outputs, each with the input that it overwrites
    flavour: str = ""  # the family's own word for this case's data, which `draw` and `arrange` act on


class Reader(Protocol):
    def __call__(self, name: str, /, *index: Any) -> Any:
        """Part of an argument in its `full_shape`, as float64; an index argument, as int64.

        Each axis takes a list of positions, or None for all. An axis that is absent or shared stays of length 1.
        """


@dataclass(frozen=True)
class Expected:
    """The bounds of part of an output. `index` is as a Reader takes it.

    A quantised output is judged against the scales that it was stored with. `scales` reads them after the run.
    """

    name: str
    index: tuple[Any, ...]
    bounds: Bounds
    scales: Callable[[Reader], Any] | None = None


class Family(Protocol):
    """defaults.py has the members that a family may not need."""

    OPTIONS: tuple[Option, ...]  # its own
    TAKES: frozenset[str]  # the shared options that it honours; the others are refused
    TENSOR_RATE: float  # its instructions' peak, against the dense one for the type

    def recipes(self, options: Options) -> Iterator[tuple[Recipe, Assessment]]:
        """Every way to fill in the choices left out, best first. The invalid ones come last."""

    def make_spec(self, options: Options) -> Spec: ...

    def space(self, spec: Spec, problem: Problem, choices: Choices) -> Space: ...

    def seconds(self, recipe: Recipe, problem: Problem) -> float:
        """The cost model's guess at one launch."""

    def alternatives(self, options: Options, name: str) -> Iterator[Any]:
        """Other values of one option, nearest first."""

    def options_of(self, recipe: Recipe) -> dict[str, Any]:
        """Options that give exactly this recipe."""

    def problem_of(self, options: Options, spec: Spec) -> Problem | None: ...

    def supports(self, recipe: Recipe) -> dict[str, list[Any]]:
        """The values that each Launch choice may take, besides being left to the planner."""

    def signature(self, spec: Spec) -> Signature: ...

    def formula(self, spec: Spec) -> str:
        """What the output is, in words that a comment can hold."""

    def default_name(self, recipe: Recipe) -> str: ...

    def source(self, recipe: Recipe) -> Source: ...

    def cases(self, recipe: Recipe) -> list[Case]:
        """Small problems that between them reach every path of the kernel."""

    def default_problem(self, recipe: Recipe) -> Problem:
        """A large problem that suits the kernel, for when none is given."""

    def describe(self, problem: Problem) -> str: ...

    def spread(self, problem: Problem) -> float:
        """The deviation of random weights that keeps the sums near 1, where activations bend."""

    def draw(self, spec: Spec, case: Case, argument: Argument, shape: Any, rng: Any) -> Any:
        """Independent random values for an argument, or None for the usual ones."""

    def arrange(self, spec: Spec, case: Case, arrays: Mapping[str, Any], rng: Any) -> None:
        """Writes the data that has a structure, into arrays of `full_shape`. A large run has only index arguments."""

    def expected(self, spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
        """Every element that the kernel writes; or with a `limit`, a sample from about that many rows."""

    def bytes_moved(self, spec: Spec, problem: Problem, read: Reader) -> int | None:
        """The least that a kernel must move, or None if that is each argument once."""

    def flops(self, problem: Problem) -> int: ...

    def baselines(self, spec: Spec, torch: Any) -> dict[str, Baseline]:
        """The vendor library's ways to compute the same thing from torch tensors, by name."""
