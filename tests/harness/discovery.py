"""Finds each kernel's tests/<kernel>/cases.py, which is all that the shared tests need of it.

PARITY          name -> case; run everywhere
GPU_PARITY      name -> case; too large for the interpreter
REPLAYED        names from either, also replayed from a CUDA graph, repeated, and run from two threads
TRACED          names from PARITY, also run under torch.compile and opcheck; together they call every op
PROBED          name -> small case, one or more for each function; its tensors are made strided, huge and wrong in turn
UNPROBED        the other exported functions -> why each needs no such case
CONTIGUOUS_ONLY the probed functions that refuse every gap in every tensor's strides, as their upstreams do
ACCEPTED        function -> the "argument:fault" that still make a valid call, such as "cache:0" for fewer slots
BATCHED         name -> (batch) -> case; run with 0, and their compiled variants are counted from 1 to 512
compiled_calls  (kernel, path) -> problems that are compiled for every target
swept_calls     (kernel) -> problems that differ only in batch and length, and so may compile only a few variants
SWEPT_VARIANTS  optional: Triton function's name, or (path, name) -> the variants that it may compile there
SPILL_BUDGETS   for a kernel with a Hopper path: each of its Triton functions' names -> the most accesses of local
                memory that a binary may hold, on the oldest Triton and on later ones
STACK_BUDGETS   any other Triton function's name -> the bytes that a thread may spill, on NVIDIA and on AMD, if over 64
GROWING         name -> (length) -> case; a decode loop over such lengths must keep to a few plans
check_binary    optional: (binary) -> None; asserts what the kernel assumes of each cross-compiled binary
"""

from importlib import import_module

import pytest

from dropin.project import kernel_names, python_name


def cases_of(kernel_name):
    return import_module(f"tests.{python_name(kernel_name)}.cases")


def each_case(*tables):
    """Parametrise a test with `kernel_name, case_name, case`, over the named tables of every kernel."""
    parameters = []
    for kernel_name in kernel_names():
        cases = cases_of(kernel_name)
        by_name = cases.PARITY | cases.GPU_PARITY | cases.PROBED
        for name in (name for table in tables for name in getattr(cases, table)):
            marks = [pytest.mark.gpu] if name in cases.GPU_PARITY else []
            parameters.append(pytest.param(kernel_name, name, by_name[name], id=f"{kernel_name}/{name}", marks=marks))
    return pytest.mark.parametrize(("kernel_name", "case_name", "case"), parameters)
