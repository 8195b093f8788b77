"""Picks the products of a decode step again, by the time of the blocks around them.

A kernel starts while the one before it ends, and both must fit on an SM for that. So the kernel that is fastest after
itself is often not the fastest after its real neighbour.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from cutgen.core.spec import Recipe
from cutgen.models.call import Call
from cutgen.models.step import Step
from cutgen.tune.chain import Chain, first_blocks, time_chain
from cutgen.tune.runner import Job, Result, Runner

Picks = dict[int, Recipe]  # each serves the values of M above the key before its own, and up to its own

_MOST_TOKENS = 128  # with more, a launch is too long for its start to matter
_PASSES = 2
_WORTH_A_CHANGE = 1.002


def _operations(step: Step, tokens: int) -> list[str]:
    """Returns the operations of the blocks, each once, without the engine's collectives."""
    return list(dict.fromkeys(node.operation for node in step.trunk(tokens) if node.operation in step.calls))


def raced(step: Step, calls: Sequence[Call], anchors: Callable[[Call], Sequence[int]]) -> dict[int, list[str]]:
    """Returns the products to race at each number of tokens. Every operation of the blocks must be among `calls`."""
    cut, by_name, products = first_blocks(step), {call.name: call for call in calls}, {}
    for tokens in sorted({m for call in calls if call.is_product for m in anchors(call) if m <= _MOST_TOKENS}):
        names = _operations(cut, tokens)
        if by_name.keys() >= set(names):
            products[tokens] = [name for name in names if by_name[name].is_product and tokens in anchors(by_name[name])]
    return {tokens: names for tokens, names in products.items() if names}


def serving(picks: Picks, m: int) -> Recipe:
    return picks[min((top for top in picks if top >= m), default=max(picks))]


class Race:
    """Changes one operation's kernel at a time, and keeps what shortens the chain."""

    def __init__(self, runner: Runner, step: Step, picks: Mapping[str, Picks], deadline: float) -> None:
        self._runner, self._step, self._picks, self._deadline = runner, first_blocks(step), picks, deadline

    def _job(self, tokens: int, chosen: dict[str, Recipe], name: str, others: Sequence[Recipe]) -> Job:
        entrants = list(dict.fromkeys([chosen[name], *filter(self._runner.is_eligible, others)]))
        neighbours = {other: recipe for other, recipe in chosen.items() if other != name}
        chain = Chain(self._step, tokens, (*[name] * len(entrants), *neighbours))

        def on_result(result: Result) -> None:
            if (seconds := result.get("seconds")) and min(seconds) * _WORTH_A_CHANGE < seconds[0]:
                chosen[name] = entrants[seconds.index(min(seconds))]

        details = {"layout": self._step.layout, "tokens": tokens, "operations": chain.operations}
        return Job("chain", (*entrants, *neighbours.values()), time_chain, on_result, lambda: (chain,), details)

    def winners(self, candidates: Mapping[int, Mapping[str, Sequence[Recipe]]]) -> dict[str, Picks]:
        """Returns each operation's winners that are not its picks, by the number of tokens."""
        step, chosen = self._step, {}
        for tokens in candidates:
            sizes = {
                name: 1 if step.calls[name].family == "attention" else tokens for name in _operations(step, tokens)
            }
            chosen[tokens] = {name: serving(self._picks[name], m) for name, m in sizes.items()}
        for _ in range(_PASSES):
            for turn in range(max(map(len, candidates.values()), default=0)):
                turns = ((tokens, *[*own.items()][turn]) for tokens, own in candidates.items() if turn < len(own))
                jobs = [self._job(tokens, chosen[tokens], name, others) for tokens, name, others in turns if others]
                self._runner.perform("timing inside the step", jobs, self._deadline)
        changed: dict[str, Picks] = {}
        for tokens, own in candidates.items():
            for name in own:
                winner = chosen[tokens][name]
                if replace(serving(self._picks[name], tokens), problem=winner.problem) != winner:
                    changed.setdefault(name, {})[tokens] = winner
        return changed


def merged(picks: Picks, winners: Picks, anchors: Sequence[int]) -> Picks:
    """Returns the picks inside the step. A winner serves down to half its M, or to the anchor below if that is near."""
    tops = {top: max([m for m in anchors if m < top] + [top // 2 if top > 8 else 0]) for top in winners}
    ends = sorted({*picks, *tops, *filter(None, tops.values())})
    return {m: next((winners[top] for top, below in tops.items() if below < m <= top), serving(picks, m)) for m in ends}
