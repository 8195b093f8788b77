"""Lists the ways in which --quantise stores a model's weights and activations."""

from collections.abc import Mapping
from dataclasses import dataclass

from cutgen.core.errors import Refused, quoted, suggest
from cutgen.models import schemes

GROUP = 128


@dataclass(frozen=True)
class Scheme:
    """A block is the rows and the values along K that share a scale; None stands for all of K."""

    summary: str
    b_dtype: str
    weight_block: tuple[int, int | None]
    activation_block: tuple[int, int | None] | None  # None where activations keep their 16 bits
    options: Mapping[str, object]

    @property
    def weights(self) -> schemes.Weights:
        """Returns the scheme as a checkpoint that was stored in it would describe it."""
        if not self.activation_block:
            return schemes.weights_only(self.b_dtype, GROUP, has_zeros=True)
        if self.chains:
            return schemes.blocked(self.b_dtype, (GROUP, GROUP), self.b_dtype, is_1x128=True)
        return schemes.eight_bit(self.b_dtype, "row", "col")

    @property
    def chains(self) -> bool:
        """Returns whether a gate's epilogue can quantise for the layer after it, which needs no whole row."""
        return self.activation_block == (1, GROUP)


_BY_ROW = {"scale_a": "row", "scale_b": "col"}

SCHEMES = {
    "fp8": Scheme("e4m3, with a scale for each token and each output channel", "e4m3", (1, None), (1, None), _BY_ROW),
    "fp8-block": Scheme(
        "e4m3, with a scale for each 1x128 of activations and 128x128 of weights",
        "e4m3",
        (GROUP, GROUP),
        (1, GROUP),
        {"scale_a": "1x128", "scale_b": "128x128"},
    ),
    "int8": Scheme("int8, with a scale for each token and each output channel", "int8", (1, None), (1, None), _BY_ROW),
    "int4": Scheme(
        "int4 weights, with a scale and a zero point for each 128",
        "int4",
        (1, GROUP),
        None,
        {"group_size": GROUP, "zero_b": True},
    ),
}


def scheme_name(written: object) -> str:
    name = str(written).strip().lower().replace("_", "-")
    if name in ("mxfp4", "nvfp4"):
        raise Refused(f"there are no {name.upper()} kernels yet. --quantise takes {', '.join(SCHEMES)}.")
    if name not in SCHEMES:
        raise Refused(f"--quantise cannot be {quoted(written)}. {suggest(name, SCHEMES)}")
    return name
