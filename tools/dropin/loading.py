"""Loading fresh local builds through the `kernels` library, with no network."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from unittest import mock

import torch

from .build import build
from .project import NAMESPACE, Kernel, source_folders
from .requirements import require_torch_and_triton


def choose_device() -> str:
    """The GPU if there is one; else the CPU, through the repaired interpreter. Call before importing Triton."""
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"
    require_torch_and_triton()
    if os.environ.get("TRITON_INTERPRET") != "1":
        return "cuda"
    from .interpreter import repair

    repair()
    return "cpu"


def variant_name() -> str:
    """Naming the variant itself lets a CPU build of torch load it."""
    return "torch-rocm" if torch.version.hip else "torch-cuda"


@contextmanager
def local_builds() -> Iterator[None]:
    """Build everything into a temporary folder and point `get_kernel` there, in this process and its children.

    The Hub is switched off, since even a local umbrella would look there for a dependency it lacks.
    """
    if "huggingface_hub.constants" in sys.modules and os.environ.get("HF_HUB_OFFLINE") != "1":
        raise RuntimeError("huggingface_hub was imported before it could be set offline; set HF_HUB_OFFLINE=1")
    os.environ["HF_HUB_OFFLINE"] = "1"
    # LOCAL_KERNELS is split at every colon, so a TMPDIR with one gives way to the system's default.
    parent = "/tmp" if ":" in tempfile.gettempdir() else None
    with tempfile.TemporaryDirectory(prefix="dropin-builds-", dir=parent) as folder:
        overrides = []
        for kernel in map(Kernel.read, source_folders()):
            build(kernel, Path(folder, kernel.name))
            overrides.append(f"{kernel.repo_id}={Path(folder, kernel.name, variant_name())}")
        with mock.patch.dict(os.environ, LOCAL_KERNELS=":".join(overrides)):
            yield


def local_variant(name: str) -> Path:
    """The folder that `local_builds` chose for a kernel."""
    overrides = dict(entry.split("=", 1) for entry in os.environ["LOCAL_KERNELS"].split(":"))
    return Path(overrides[f"{NAMESPACE}/{name}"])


def load(name: str) -> ModuleType:
    """A kernel that `local_builds` built."""
    from kernels import get_kernel

    return get_kernel(f"{NAMESPACE}/{name}", version=1)
