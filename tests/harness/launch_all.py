"""Run a kernel's cases once, for a memory checker to watch: `python -m tests.harness.launch_all KERNEL PATH`."""

import sys

import torch

from dropin.loading import load
from dropin.paths import taking
from dropin.problem import make_problem

from .discovery import cases_of


def main(kernel_name, path):
    kernel, cases = load(kernel_name), cases_of(kernel_name)
    kernel._runtime.replay.POOLS_SCRATCH = False
    by_name = cases.PARITY | cases.GPU_PARITY | cases.PROBED
    for name in dict.fromkeys([*cases.PROBED, *cases.REPLAYED, *cases.PARITY]):
        print(name, flush=True)
        problem = make_problem(name, by_name[name], kernel, "cuda")
        with taking(path) as taken:
            problem.call(kernel)
        assert taken in problem.allowed_paths(path)
        torch.cuda.synchronize()


if __name__ == "__main__":
    main(*sys.argv[1:])
