"""Runs the modules that plan or compile for a GPU that is not here, each in a fork, so that they share one start-up.

`python -m tests.harness.fork_server` reads a JSON line for each, `[module, argument, ...]`, and answers with one,
`[exit code, stdout, stderr]`. `processes.forking` is its client.
"""

import gc
import json
import multiprocessing
import os
import runpy
import sys
import tempfile
from importlib import import_module

from triton.runtime.cache import triton_key

from .stand_in import fake_libcuda

# What loading any kernel imports.
SHARED_MODULES = ("kernels", "torch._dynamo", "triton.experimental.gluon", "dropin.problem", "pytest")


def run_module(command, stdout, stderr):
    os.dup2(stdout.fileno(), sys.stdout.fileno())
    os.dup2(stderr.fileno(), sys.stderr.fileno())
    sys.argv = command
    runpy.run_module(command[0], run_name="__main__")


def run_in_fork(command):
    with tempfile.TemporaryFile("w+") as stdout, tempfile.TemporaryFile("w+") as stderr:
        process = multiprocessing.get_context("fork").Process(target=run_module, args=(command, stdout, stderr))
        process.start()
        process.join()
        stdout.seek(0)
        stderr.seek(0)
        return process.exitcode, stdout.read(), stderr.read()


def main():
    for name in SHARED_MODULES:
        import_module(name)
    triton_key()  # hashes all of Triton's library, once
    fake_libcuda()
    gc.freeze()  # or each fork's collector would walk, and so copy, all of the above
    for line in sys.stdin:
        print(json.dumps(run_in_fork(json.loads(line))), flush=True)


if __name__ == "__main__":
    main()
