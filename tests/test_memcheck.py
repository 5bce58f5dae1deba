"""No kernel touches memory outside its tensors, as compute-sanitizer sees it."""

import os
import shutil

import pytest

from dropin.project import kernel_names

from .harness.processes import run_python

SANITIZER = shutil.which("compute-sanitizer")

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not SANITIZER, reason="needs compute-sanitizer")]

SLOT_PAST_THE_CACHE = """
import torch
from dropin.loading import load

x, cache = torch.ones(1, 8, device="cuda"), torch.ones(2, 3, 8, device="cuda")
slots, starts = torch.tensor([2], device="cuda"), torch.tensor([0, 1], device="cuda")
load("sconv").update_sconv_cache(x, cache, slots, slots > 0, starts)
torch.cuda.synchronize()
"""


def memcheck(*arguments):
    # torch's own kernels have mangled names. Its allocator would hide an overrun inside one of its large blocks.
    options = ["--tool=memcheck", "--error-exitcode=1", "--padding=256", "--kernel-name-exclude=kns=_Z"]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
    return run_python(*arguments, environment=environment, under=[SANITIZER, *options, "--print-limit=3"])


@pytest.mark.parametrize("kernel_name", kernel_names())
def test_memcheck_is_clean(path, kernel_name):
    process = memcheck("-m", "tests.harness.launch_all", kernel_name, path)
    assert process.returncode == 0, process.stdout + process.stderr
    assert "ERROR SUMMARY: 0 errors" in process.stdout


def test_memcheck_sees_a_slot_past_the_cache():
    process = memcheck("-c", SLOT_PAST_THE_CACHE)
    assert process.returncode != 0 and "Invalid __global__" in process.stdout, process.stdout + process.stderr
