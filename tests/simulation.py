"""A pretend GPU, whose times are the cost model's with a fixed error for each kernel.

`SimulatedExecutor` replaces the compilers and the GPUs inside one process. `install` goes deeper: with fake_driver.c,
real kernels are compiled, loaded and planned in real worker processes, and only results and times are made up.
"""

import json
import os
import random
import time
from pathlib import Path

from cutgen.core.files import seal
from cutgen.families import family
from cutgen.jit.artifact import CUBIN, PLANNER, SOURCE, Artifact, Report
from cutgen.jit.planner import ABI_VERSION
from cutgen.tune.executors import Card

VERIFICATION = {"card": "Pretend", "cases": 18, "elements": 1, "largest_error": 0.0, "cosine": 1.0}


def true_seconds(recipe, problem):
    error = random.Random(repr((recipe.config, recipe.launch))).uniform(1.0, 1.15)
    return family(recipe.spec.family).seconds(recipe, problem) * error


def opposed_seconds(recipe, problem):
    """Returns a time that is longer wherever the cost model's is shorter."""
    return 1e-8 / family(recipe.spec.family).seconds(recipe, problem)


def unrelated_seconds(recipe, problem):
    """Returns a time that owes nothing to the cost model, nor to the same kernel's time at another size."""
    return random.Random(repr((recipe.config, recipe.launch, problem))).uniform(1e-5, 1e-4)


class SimulatedExecutor:
    """`fail(stage, recipe)` may raise. `log` has the stage, slot and recipes of each job."""

    def __init__(self, gpus=1, card="Pretend", toolchain="first"):
        self.count, self.card = gpus, Card(card, 132, "13.0")
        self.toolchain = {"id": toolchain, "nvcc": "13.0.0", "host": "g++", "cutlass": "4.2.0"}
        self.abi = ABI_VERSION
        self.log, self.built = [], []
        self.fail = lambda stage, recipe: None
        self.seconds = true_seconds
        self.bits = lambda recipe: "same"
        self.rounds = set()  # of each timing beside a baseline

    def baselines(self, recipe, seconds, forms=None):
        return {"cuBLAS": seconds * (0.95 if recipe.problem["m"] == 64 else 1.1)}

    def seconds_in_step(self, recipe, problem):
        return self.seconds(recipe, problem)

    @property
    def shared_count(self):
        return self.count

    def build(self, recipe):
        self.fail("compile", recipe)
        self.built.append(recipe)
        files = {SOURCE: seal(repr(recipe.config)).encode(), CUBIN: b"", PLANNER: b""}
        report = Report(0, 0, 0, recipe.config.stages, 0, True, True, [], 0.0, abi=self.abi)
        return Artifact(
            Path(), "", recipe, family(recipe.spec.family).supports(recipe), "", self.toolchain, report, files
        )

    def run(self, slot, job, *args):
        stage = job.__name__
        if stage in ("warm_baselines", "ceilings"):
            return {"bytes_per_second": 3e12, "flops_16bit": 8e14}
        if stage == "kernel_names":
            return {"names": [f"{args[-1]}'s kernel"]}
        recipes, problem = [artifact.recipe for artifact in args[0]], args[1]
        self.log.append((stage, slot, tuple(recipes)))
        for recipe in recipes:
            self.fail(stage, recipe)
        if stage == "time_chain":
            entrants = recipes[: args[2].operations.count(args[2].operations[0])]
            return {"seconds": [self.seconds_in_step(recipe, recipe.problem) for recipe in entrants]}
        times = [self.seconds(recipe, problem) for recipe in recipes]
        if stage == "retime":
            if args[3]:
                self.rounds.add(args[2])
            moved = 2 * (problem["m"] * (problem["n"] + problem["k"]) + problem["n"] * problem["k"])
            baselines = self.baselines(recipes[0], times[0], *args[4:]) if args[3] else {}
            return {"seconds": times, "baselines": baselines, "why_no_baseline": None, "bytes": moved}
        return {"first_pass": {"seconds": times[0]}, "verification": VERIFICATION}.get(stage) or {
            "bits": self.bits(recipes[0])
        }

    def close(self):
        pass


def install():
    """SIMULATION_LOG gets a line for each timing, which takes SIMULATION_DELAY seconds."""
    from cutgen.families.comparison import Accuracy
    from cutgen.gpu import bench, verify, workload

    real_capture, real_time = bench.Timer.capture, bench.Timer.time

    def capture(self, kernel):
        graph = real_capture(self, kernel)
        graph.kernel = kernel
        return graph

    def timed(self, replays, rounds=bench.ROUNDS, warm_up=3):
        real_time(self, replays, rounds, warm_up)
        kernels = {name: replay.__self__.kernel for name, replay in replays.items()}
        time.sleep(float(os.environ.get("SIMULATION_DELAY", 0)))
        with Path(os.environ["SIMULATION_LOG"]).open("a") as log:
            candidates = [repr(kernel.artifact.recipe) for kernel in kernels.values()]
            print(json.dumps([os.getppid(), self._device.ordinal, rounds, candidates]), file=log)
        return {name: true_seconds(kernel.artifact.recipe, self.workload.problem) for name, kernel in kernels.items()}

    bench.Timer.capture, bench.Timer.time, bench.WEIGHT_BYTES = capture, timed, 0
    workload.Workload.check = lambda *_: Accuracy(1, 0.0, 1.0)
    workload.Workload.check_all_written = lambda _: None
    verify.verify_cases = lambda *_: []
    verify._repeat_beside_neighbour = lambda *_: 1
