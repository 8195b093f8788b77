"""What the rest of cutgen asks of a family of kernels."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from types import ModuleType
from typing import Any

from numpy.random import Generator
from numpy.typing import ArrayLike

from cutgen.core.options import Option, Options
from cutgen.core.shapes import Shape
from cutgen.core.signature import Argument, Signature
from cutgen.core.spec import Config, Problem, Recipe, Spec
from cutgen.epilogue.bounds import Array
from cutgen.epilogue.expected import Expected, Reader
from cutgen.families.base import Case, weight_deviation
from cutgen.families.baselines import Baseline
from cutgen.families.search import KernelType, Search
from cutgen.jit.render import Source


class Family(Search):
    """A subclass gives the abstract members, here and in Search, and replaces any default that does not suit it."""

    OPTIONS: tuple[Option, ...] = ()  # the options that this family declares
    TAKES: frozenset[str]  # the shared options, and other families', that it takes; the rest are refused
    AXES = "mnk"  # the sizes that `describe` lists
    TENSOR_RATE = 1.0  # its instructions' peak, against the dense one for the type
    KERNEL: KernelType  # a family with several replaces the next two methods instead

    def kernel_of(self, spec: Spec, config: Config) -> KernelType:
        return self.KERNEL

    def kernels_for(self, spec: Spec, given: Options) -> Sequence[KernelType]:
        return [self.KERNEL]

    def alternatives(self, options: Options, name: str) -> Iterator[Any]:
        """Yields other values of one option, nearest first."""
        return iter(())

    @abstractmethod
    def options_of(self, recipe: Recipe) -> dict[str, Any]:
        """Returns options that give exactly this recipe."""

    @abstractmethod
    def signature(self, spec: Spec) -> Signature: ...

    def is_linear_layer(self, spec: Spec) -> bool:
        """Returns whether the kernel is only an expression of a @ b on plain tensors, as a patched model needs."""
        return False

    @abstractmethod
    def formula(self, spec: Spec) -> str:
        """Returns what the output is, in words that a comment can hold."""

    @abstractmethod
    def default_name(self, recipe: Recipe) -> str: ...

    @abstractmethod
    def source(self, recipe: Recipe) -> Source: ...

    @abstractmethod
    def cases(self, recipe: Recipe) -> list[Case]:
        """Returns small problems that between them reach every path of the kernel."""

    def default_problem(self, recipe: Recipe) -> Problem:
        """Returns a large problem that suits the kernel, for verifying and timing it when none is given."""
        return self.typical(recipe.spec, recipe.config)

    def describe(self, problem: Problem) -> str:
        sizes = "x".join(str(problem[axis]) for axis in self.AXES)
        return sizes if problem["batch"] == 1 else f"{sizes}, batch {problem['batch']}"

    def spread(self, problem: Problem) -> float:
        """Returns the standard deviation of random weights."""
        return weight_deviation(problem)

    def draw(self, spec: Spec, case: Case, argument: Argument, shape: Shape, rng: Generator) -> ArrayLike | None:
        """Returns independent random values for an argument, or None for the usual ones."""
        return None

    def arrange(self, spec: Spec, case: Case, arrays: Mapping[str, Array], rng: Generator) -> None:
        """Writes the data that has a structure, into arrays of `full_shape`. A large run has only index arguments."""

    @abstractmethod
    def expected(self, spec: Spec, problem: Problem, read: Reader, limit: int | None) -> Iterator[Expected]:
        """Yields every element that the kernel writes; or with a `limit`, a sample from about that many rows."""

    def bytes_moved(self, spec: Spec, problem: Problem, read: Reader) -> int | None:
        """Returns the least that a kernel must move, or None if that is each argument once."""
        return None

    def flops(self, problem: Problem) -> int:
        return 2 * problem["m"] * problem["n"] * problem["k"] * problem["batch"]

    @abstractmethod
    def baselines(self, spec: Spec, torch: ModuleType) -> dict[str, Baseline]:
        """Returns the vendor library's ways to compute the same thing from torch tensors, by name."""
