"""Loading a kernel from this package's own sources, with no Hub."""

import functools
import json
import os
import tempfile
from pathlib import Path
from types import ModuleType

from .build import build
from .project import ROOT, Kernel, kernel_names


@functools.cache
def load(name: str) -> ModuleType:
    """The module that `get_kernel` would give for a kernel such as "flash-mla". Its build is kept for later runs."""
    if name not in kernel_names():
        raise ValueError(f"name must be one of {', '.join(kernel_names())}, got {name!r}")
    # Imported late, so that `import dropin` stays quick.
    from huggingface_hub import cached_assets_path
    from kernels import get_local_kernel

    from .loading import variant_name

    if os.environ.get("TRITON_INTERPRET") == "1":
        from .interpreter import repair

        repair()
    builds = cached_assets_path("dropin-kernels", "builds", name)
    with tempfile.TemporaryDirectory(dir=builds) as staging:
        build(Kernel.open(ROOT / "kernels" / name), Path(staging))
        fresh = Path(staging, variant_name())
        kept = builds / json.loads((fresh / "metadata.json").read_text(encoding="utf-8"))["id"]
        try:
            fresh.rename(kept)
        except OSError:
            # The id follows the content, so an earlier run or another rank has put the same files there.
            if not kept.is_dir():
                raise
    return get_local_kernel(kept)
