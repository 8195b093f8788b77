"""Finds what a checkpoint calls a model's weights, since transformers renames and fuses them as it loads."""

import re

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from cutgen.models.quantisation import TEXT_MODELS

_TEXT_MODEL = re.compile(rf"^({'|'.join(map(re.escape, TEXT_MODELS))})\.")


class StoredNames:
    """Undoes a model's conversions, as saving it does."""

    def __init__(self, model: torch.nn.Module) -> None:
        conversions = reversed(get_model_conversion_mapping(model, add_legacy=False))
        # Only a checkpoint can tell whether it has an optional prefix, so saving leaves those alone too.
        undoing = [own.reverse_transform() for own in conversions if type(own).__name__ != "PrefixChange"]
        self._converters = [own for own in undoing if hasattr(own, "operations")]
        self._renamings = [own for own in undoing if own not in self._converters]

    def of(self, parameter: str) -> list[str]:
        """Returns the checkpoint's modules that make up a parameter, as a text-only model would name them.

        A `*` stands for an expert's number.
        """
        names = [parameter]
        for converter in self._converters:
            renamed, matched = converter.rename_source_key(parameter)
            if matched:
                names = [renamed.replace(converter.target_patterns[0], own) for own in converter.target_patterns]
                break
        for renaming in self._renamings:
            names = [renaming.rename_source_key(name)[0] for name in names]
        return [_TEXT_MODEL.sub("model.", name).removesuffix(".weight") for name in names]
