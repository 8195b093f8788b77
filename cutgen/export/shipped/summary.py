"""Summarises what a patch did, in a few lines."""

import re
from collections import Counter
from collections.abc import Mapping

ONLY_PLAIN = "A patch swaps only unquantised GEMMs with one output; call other kernels yourself."


def summarise(
    swapped: Mapping[str, str], left_alone: Mapping[str, str], fallen_back: Mapping[str, str] | None = None
) -> str:
    """Lists the layers under each heading. Those that differ only in their block's number share a line."""
    lines, sections = [], {"Swapped": swapped, "Left alone": left_alone}
    if fallen_back:
        sections["Fallen back to the stock forward"] = fallen_back
    for title, layers in sections.items():
        lines.append(f"{title}: {len(layers)} {'layer' if len(layers) == 1 else 'layers'}")
        alike: Counter[tuple[str, str]] = Counter()
        examples = {}
        for name, text in layers.items():
            key = re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text
            alike[key], examples[key] = alike[key] + 1, name
        lines += [f"  {f'{key[0]} ({n})' if n > 1 else examples[key]}: {key[1]}" for key, n in alike.items()]
    return "\n".join(lines)
