"""Count the variants that a sweep of the batch would compile on Hopper: `python -m tests.harness.sweep`.

Nothing is compiled or run. Prints JSON: "kernel/case/path/Triton function" -> variants.
"""

import json
from collections import defaultdict

import torch
import triton

from dropin.loading import load
from dropin.paths import taking
from dropin.project import kernel_names

from .cross_compile import stand_in_driver
from .discovery import cases_of

# Triton specialises on 1 and on multiples of 16, and schedules change at powers of two and at multiples of 33 programs.
BATCHES = sorted(
    {*range(1, 10), *(edge + step for edge in (16, 32, 64, 66, 128, 132, 256, 264, 511) for step in (0, 1))}
)


def main():
    torch.set_num_threads(1)
    variants, name = defaultdict(set), None

    def note_and_skip(*, key, fn, **_):
        variants[f"{name}/{fn.name}"].add(key)
        return True

    triton.knobs.runtime.jit_cache_hook = note_and_skip
    for kernel_name in kernel_names():
        kernel = load(kernel_name)
        stand_in_driver(kernel, "sm_90")
        kernel._runtime.INTERPRETED = True  # or some functions would decline these CPU tensors
        for case_name, make_case in cases_of(kernel_name).BATCHED.items():
            for batch in BATCHES:
                problem = make_case(batch).build(kernel)
                for path in ["portable"] if problem.pathless else ["portable", "hopper"]:
                    name = f"{kernel_name}/{case_name}/{path}"
                    with taking(path):
                        problem.call(kernel)
    print(json.dumps({name: len(keys) for name, keys in variants.items()}))


if __name__ == "__main__":
    main()
