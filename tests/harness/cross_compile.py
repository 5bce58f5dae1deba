"""Compile a kernel for a GPU that is not here: `python -m tests.harness.cross_compile KERNEL TARGET PATH`.

Calls the public functions on CPU tensors, with a stand-in driver and every launch turned into a compilation, so
each binary has a real launch's specialisation. Prints JSON. It needs a process of its own, because the
interpreter is chosen at import and because a compiler fault can abort.
"""

import json
import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from dropin.loading import load
from dropin.paths import path_of, taking

from .discovery import cases_of
from .targets import TARGETS


def stand_in_driver(kernel, target_name):
    device = kernel._runtime.Device(*TARGETS[target_name])
    kernel._runtime.describe_device = lambda _: device
    is_nvidia = device.backend == "cuda"
    target = GPUTarget("cuda", int(device.arch[3:]), 32) if is_nvidia else GPUTarget("hip", device.arch, 64)
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_target=lambda: target, get_current_device=lambda: 0, get_current_stream=lambda _: 0)
    )


def pretend(kernel, target_name, check_binary):
    """Return the list that each launch from now on appends a description of its binary to."""
    stand_in_driver(kernel, target_name)
    launches, run = [], JITFunction.run

    def compile_only(function, *args, warmup, **kwargs):
        assert "enable_fp_fusion" in kwargs, "Triton 3.9 warns without it, and 3.10 changes the default"
        binary = run(function, *args, warmup=True, **kwargs)
        check_binary(binary)
        launches.append(
            {
                "name": binary.name,
                "path": path_of(function),
                "hash": binary.hash,
                "shared_memory": binary.metadata.shared,
                "tensor_memory": getattr(binary.metadata, "tmem_size", None) or 0,
            }
        )
        return binary

    JITFunction.run = compile_only
    return launches


def main(kernel_name, target_name, path):
    torch.set_num_threads(1)
    kernel, cases = load(kernel_name), cases_of(kernel_name)
    launches = pretend(kernel, target_name, getattr(cases, "check_binary", lambda _: None))

    def compile_all(problems):
        calls = []
        for problem in problems:
            launches.clear()
            with taking(path):
                problem.call(kernel)
            [paths] = problem.allowed_paths(path)
            calls.append({"function": problem.function, "paths": list(paths), "launches": list(launches)})
        return calls

    report = {"compiled": compile_all(cases.compiled_calls(kernel, path))}
    if target_name == "sm_90":
        report["swept"] = compile_all(cases.swept_calls(kernel))
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])
