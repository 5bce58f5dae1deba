"""A GPU that is not here. Use it in a process of its own, with the interpreter off."""

import atexit
import ctypes
import functools
import os
import subprocess
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from .targets import TARGETS


def pretend(kernel, target_name):
    """CPU tensors now plan and compile for the target. For NVIDIA they also launch, into a driver that runs nothing."""
    device = kernel._runtime.Device(*TARGETS[target_name])
    kernel._runtime.device.describe_device = functools.cache(lambda _: device)
    if device.backend == "cuda":
        from triton.backends.nvidia.driver import CudaDriver

        libcuda = fake_libcuda()
        torch.cuda.current_device = lambda: 0
        torch.cuda.set_device = lambda _: libcuda.cuCtxSetCurrent(1)
        driver, target = CudaDriver(), GPUTarget("cuda", device.capability, 32)
    else:
        driver, target = type("Driver", (), {})(), GPUTarget("hip", device.arch, 64)
    driver.get_current_target = lambda: target
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda _: 0
    triton.runtime.driver.set_active(driver)


@functools.cache
def fake_libcuda():
    """Loaded first, it is what Triton's launchers then find under that name."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    library, source = Path(folder.name, "libcuda.so.1"), Path(__file__).with_name("fake_cuda.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = folder.name
    return ctypes.CDLL(str(library))
