"""Lists the ways in which --quantise stores a model's weights and activations."""

from dataclasses import dataclass

from cutgen import fp4
from cutgen.core.errors import Refused, quoted, suggest
from cutgen.models import schemes

GROUP = 128


@dataclass(frozen=True)
class Scheme:
    """A block is the rows and the values along K that share a scale; None stands for all of K."""

    summary: str
    weight_block: tuple[int, int | None]
    activation_block: tuple[int, int | None] | None  # None where activations keep their 16 bits
    weights: schemes.Weights  # as a checkpoint that was stored in this way would describe it

    @property
    def b_dtype(self) -> str:
        return self.weights.b_dtype

    @property
    def chains(self) -> bool:
        """Returns whether a gate's epilogue can quantise for the layer after it, which needs no whole row."""
        return self.activation_block == (1, GROUP)


SCHEMES = {
    "fp8": Scheme(
        "e4m3, with a scale for each token and each output channel",
        (1, None),
        (1, None),
        schemes.eight_bit("e4m3", "row", "col"),
    ),
    "fp8-block": Scheme(
        "e4m3, with a scale for each 1x128 of activations and 128x128 of weights",
        (GROUP, GROUP),
        (1, GROUP),
        schemes.blocked("e4m3", (GROUP, GROUP), "e4m3", is_1x128=True),
    ),
    "fp8-weights": Scheme(
        "e4m3 weights, with a scale for each output channel", (1, None), None, schemes.fp8_weights("col")
    ),
    "int8": Scheme(
        "int8, with a scale for each token and each output channel",
        (1, None),
        (1, None),
        schemes.eight_bit("int8", "row", "col"),
    ),
    "int4": Scheme(
        "int4 weights, with a scale and a zero point for each 128",
        (1, GROUP),
        None,
        schemes.weights_only("int4", GROUP, has_zeros=True),
    ),
    **{
        name: Scheme(
            f"{name.upper()} weights, with a scale for each {size}", (1, size), None, schemes.four_bit_floats(name)
        )
        for name, size in fp4.GROUP_SIZES.items()
    },
}


def scheme_name(written: object) -> str:
    name = str(written).strip().lower().replace("_", "-")
    if name not in SCHEMES:
        raise Refused(f"--quantise cannot be {quoted(written)}. {suggest(name, SCHEMES)}")
    return name
