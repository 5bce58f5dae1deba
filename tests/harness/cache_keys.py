"""Each Triton function's key in the disk cache: `python -m tests.harness.cache_keys KERNEL forward|backward`.

The functions are met in the order of the compiled calls, or in its reverse. Nothing is compiled. Prints JSON.
"""

import json
import sys

from dropin.loading import load

from .cross_compile import planned_launches
from .discovery import cases_of
from .stand_in import pretend


def main(kernel_name, order):
    kernel, functions = load(kernel_name), []
    pretend(kernel, "sm_90")
    for path in ("hopper", "portable"):
        with kernel._runtime.rehearsal.rehearsing():
            problems = list(cases_of(kernel_name).compiled_calls(kernel, path))
        functions += [launch.kernel for problem in problems for launch in planned_launches(kernel, problem, path)]
    for function in functions[:: 1 if order == "forward" else -1]:
        kernel._runtime.binaries.hash_callees_first(function)
    print(json.dumps({f"{each.fn.__module__}.{each.__name__}": each.cache_key for each in functions}))


if __name__ == "__main__":
    main(*sys.argv[1:])
