"""Matches a checkpoint's module names against the patterns in its settings, by the rule of the tool that wrote them."""

import fnmatch
import re
from collections.abc import Callable, Iterable

from cutgen.core.errors import Refused, quoted

# Turns a pattern into a regular expression that matches from the start of a module's name.
Rule = Callable[[str], str]

_FULL_NAME = re.compile(r"(model|language_model|thinker|transformer|bert)\.[\w.]+")
_BOUNDARY = r"((?<=\.)|(?=\.|$))"


def as_wildcards(pattern: str) -> str:
    """ModelOpt's rule takes shell wildcards. Its older releases name any run of a module's dotted parts."""
    return r"(.*\.)?" + fnmatch.translate(pattern.strip("."))[:-2] + _BOUNDARY  # less the anchor at its end


def as_transformers(pattern: str) -> str:
    """Transformers' rule takes the end of a name, or a regular expression for its start.

    Its older releases also name any run of a module's dotted parts.
    """
    loose = rf"{as_wildcards(pattern)}|.*{re.escape(pattern)}$"
    return loose if re.search(r"^\*|\*\*", pattern) else f"(?:{pattern}){_BOUNDARY}|{loose}"


def as_awq(pattern: str) -> str:
    """AutoAWQ's rule takes any piece of the name within a block, and transformers loads the result by its own."""
    return rf".*?\.\d+\..*{re.escape(pattern)}|{as_transformers(pattern)}"


def as_autoround(pattern: str) -> str:
    """AutoRound's rule takes a regular expression for any piece of a name."""
    return f".*(?:{pattern})"


class Patterns:
    """Matches names against a list of patterns. One that starts with `re:` is a regular expression, whatever the rule.

    With no rule, the others are exact names. With one, a full name also covers the modules inside it. Full names are
    looked up, because a checkpoint may list every expert's.
    """

    def __init__(self, patterns: Iterable[str], rule: Rule | None) -> None:
        self._names: dict[str, str] = {}
        self._expressions: dict[str, re.Pattern[str]] = {}
        self._covers_children = rule is not None
        for pattern in patterns:
            try:
                if pattern.startswith("re:"):
                    self._expressions[pattern] = re.compile(pattern[3:])
                elif rule and not _FULL_NAME.fullmatch(pattern):
                    self._expressions[pattern] = re.compile(rule(pattern))
                else:
                    self._names[pattern.rstrip(".")] = pattern
            except (re.error, OverflowError, RecursionError):
                raise Refused(f"{quoted(pattern.removeprefix('re:'))} is not a valid regular expression.") from None

    def match(self, module: str) -> str | None:
        """Returns the nearest name that covers the module, or else the first pattern that matches it."""
        name = module
        while name and name not in self._names:
            name = name.rpartition(".")[0] if self._covers_children else ""
        if name:
            return self._names[name]
        return next((pattern for pattern, own in self._expressions.items() if own.match(module)), None)
