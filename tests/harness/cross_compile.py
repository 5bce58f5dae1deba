"""Compile a kernel for a GPU that is not here: `python -m tests.harness.cross_compile KERNEL TARGET PATH`.

Plans the public functions' calls on CPU tensors and compiles each launch. For sm_90 it then makes the calls, so that
Triton's launcher reads every argument. Prints JSON. It needs a process of its own, because the interpreter is chosen at
import and because a compiler fault can abort.
"""

import functools
import json
import re
import sys

import torch

from dropin.loading import load
from dropin.paths import taking

from .discovery import cases_of
from .sass import local_accesses, stack_bytes
from .stand_in import pretend


def planned_launches(kernel, problem, path):
    with taking(path), kernel._runtime.rehearsal.rehearsing() as plans:
        problem.call(kernel)
    return [launch for plan in plans for launch in plan.launches]


def folder_of(launch):
    """The path whose folder defines the Triton function, or None for one that lies beside them."""
    folders = set(launch.kernel.fn.__module__.split(".")) & {"portable", "ampere", "hopper", "blackwell"}
    return folders.pop() if folders else None


def check_products(binary):
    """A warp-level product with fewer terms than four threads hold of a row compiles, and counts some twice."""
    pattern = r"tt\.dot .*?: tensor<(?:\d+x)+(\d+)x\w+, .*?kWidth = (\d+)"
    for depth, width in re.findall(pattern, binary.asm["ttgir"]) if "cubin" in binary.asm else ():
        assert int(depth) >= 4 * int(width), f"{binary.name} has {depth} terms in runs of {width}"


def main(kernel_name, target_name, path):
    torch.set_num_threads(1)
    kernel, cases = load(kernel_name), cases_of(kernel_name)
    pretend(kernel, target_name)

    @functools.cache
    def inspect(binary, on_hopper):
        check_products(binary)
        getattr(cases, "check_binary", lambda _: None)(binary)
        return {
            "name": binary.name,
            "hash": binary.hash,
            "shared_memory": binary.metadata.shared,
            "tensor_memory": getattr(binary.metadata, "tmem_size", None) or 0,
            "spills": local_accesses(binary) if on_hopper else None,
            "stack": None if on_hopper else stack_bytes(binary),
        }

    def describe(launch):
        assert "enable_fp_fusion" in launch.options, "Triton 3.9 warns without it, and 3.10 changes the default"
        binary = kernel._runtime.binaries.compiled(launch)
        return inspect(binary, folder_of(launch) == "hopper") | {"path": launch.path, "folder": folder_of(launch)}

    def compile_all(problems):
        calls = []
        with kernel._runtime.rehearsal.rehearsing():  # some inputs are made by the kernel itself
            problems = list(problems)
        for problem in problems:
            launches = [describe(launch) for launch in planned_launches(kernel, problem, path)]
            if target_name == "sm_90":
                with taking(path):
                    problem.call(kernel)
            [paths] = problem.allowed_paths(path)
            calls.append({"function": problem.function, "paths": list(paths), "launches": launches})
        return calls

    report = {"compiled": compile_all(cases.compiled_calls(kernel, path))}
    if target_name == "sm_90" or (target_name, path) == ("sm_86", "ampere"):
        report["swept"] = compile_all(cases.swept_calls(kernel))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
