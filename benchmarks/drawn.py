"""Draws GEMM shapes from the layers of dense models, so that a benchmark meets sizes that nobody tuned for."""

import math
import random
from typing import NamedTuple

from benchmarks.suite import Shape

BANDS = {"decode": (1, 32), "middle": (33, 512), "large": (513, 8192)}
COUNT = 16
_MOST_SAMPLED_ROWS = 512  # an engine computes logits for one row of each sequence, and not for a whole prompt


class Model(NamedTuple):
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    intermediate: int
    vocabulary: int

    def weights(self, tp: int) -> dict[str, tuple[int, int]]:
        """Returns N and K of each layer, on one of `tp` GPUs."""
        return {
            "qkv_proj": ((self.heads + 2 * self.kv_heads) * self.head_dim // tp, self.hidden),
            "o_proj": (self.hidden, self.heads * self.head_dim // tp),
            "gate_up_proj": (2 * self.intermediate // tp, self.hidden),
            "down_proj": (self.hidden, self.intermediate // tp),
            "lm_head": (self.vocabulary // tp, self.hidden),
        }


MODELS = {
    "Llama-3.2-1B": Model(2048, 32, 8, 64, 8192, 128256),
    "Llama-3.1-8B": Model(4096, 32, 8, 128, 14336, 128256),
    "Llama-3.1-70B": Model(8192, 64, 8, 128, 28672, 128256),
    "Phi-3-mini": Model(3072, 32, 32, 96, 8192, 32064),
    "Qwen2.5-7B": Model(3584, 28, 4, 128, 18944, 152064),
    "Qwen3-32B": Model(5120, 64, 8, 128, 25600, 151936),
    "Gemma-2-9B": Model(3584, 16, 8, 256, 14336, 256000),
    "Gemma-3-27B": Model(5376, 32, 16, 128, 21504, 262208),
}


def draw(seed: int, rows: tuple[int, int], layers: tuple[str, ...] = (), count: int = COUNT) -> list[Shape]:
    """Returns shapes whose M is log-uniform within `rows`, and whose weight is one of `layers`, by default any."""
    chance = random.Random(repr((seed, rows, layers)))
    weights = {
        weight
        for model in MODELS.values()
        for tp in (1, 2)
        for name, weight in model.weights(tp).items()
        if (name in layers if layers else name != "lm_head" or rows[1] <= _MOST_SAMPLED_ROWS)
    }
    low, high = math.log(rows[0]), math.log(rows[1] + 1)
    return sorted((int(math.exp(chance.uniform(low, high))), n, k) for n, k in chance.sample(sorted(weights), count))
