"""What a server's changing sizes would cost on Hopper: `python -m tests.harness.sweep KERNEL`.

Nothing is compiled or run. Prints JSON with "variants", "case/path/Triton function" -> binaries over a sweep of the
batch, and "plans", "case/path" -> plans made in a decode loop.
"""

import json
import sys
from collections import defaultdict

import torch

from dropin.loading import load
from dropin.paths import taking

from .cross_compile import planned_launches
from .discovery import cases_of
from .stand_in import pretend

# Triton specialises on 1 and on multiples of 16, and schedules change at powers of two and at multiples of 33 programs.
BATCHES = sorted(
    {*range(1, 10), *(edge + step for edge in (16, 32, 64, 66, 128, 132, 256, 264, 511) for step in (0, 1))}
)
LENGTHS = range(1000, 1130)


def paths_of(problem):
    return ["portable"] if problem.pathless else ["portable", "hopper"]


def count_variants(kernel, cases):
    variants = defaultdict(set)
    for name, make_case in cases.BATCHED.items():
        for batch in BATCHES:
            problem = make_case(batch).build(kernel)
            for path in paths_of(problem):
                for launch in planned_launches(kernel, problem, path):
                    variants[f"{name}/{path}/{launch.name}"].add(kernel._runtime.rehearsal.variant_of(launch))
    return {name: len(keys) for name, keys in variants.items()}


def count_plans(kernel, cases):
    plans = defaultdict(int)
    for name, make_case in cases.GROWING.items():
        for length in LENGTHS:
            problem = make_case(length).build(kernel)
            for path in paths_of(problem):
                before = len(kernel.planned)
                with taking(path):
                    problem.call(kernel)
                plans[f"{name}/{path}"] += len(kernel.planned) - before
    return plans


def main(kernel_name):
    torch.set_num_threads(1)
    kernel, cases = load(kernel_name), cases_of(kernel_name)
    pretend(kernel, "sm_90")
    kernel._runtime.INTERPRETED = True  # or some functions would decline these CPU tensors
    kernel.planned = []

    def note_and_skip(plan, call):
        kernel.planned.append(plan)
        return kernel._runtime.replay.zeroed_results(plan, call)

    kernel._runtime.operation.runner = note_and_skip
    print(json.dumps({"variants": count_variants(kernel, cases), "plans": count_plans(kernel, cases)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
