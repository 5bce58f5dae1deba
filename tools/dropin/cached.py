"""Loading a kernel from this package's own sources, with no Hub."""

import functools
import json
import uuid
from pathlib import Path
from types import ModuleType

from .build import variants_of
from .project import ROOT, Kernel, kernel_names


@functools.cache
def load(name: str) -> ModuleType:
    """The module that `get_kernel` would give for a kernel such as "flash-mla". Its build is kept for later runs."""
    if name not in kernel_names():
        raise ValueError(f"name must be one of {', '.join(kernel_names())}, got {name!r}")
    # Imported late, so that `import dropin` stays quick.
    import triton
    from huggingface_hub import cached_assets_path
    from kernels import get_local_kernel

    from .loading import variant_name

    if triton.knobs.runtime.interpret:
        from .interpreter import repair

        repair()
    files = variants_of(Kernel.open(ROOT / "kernels" / name))[variant_name()]
    builds = cached_assets_path("dropin-kernels", "builds", name)
    kept = builds / json.loads(files["metadata.json"])["id"]
    for path, content in files.items():
        if not (kept / path).is_file() or (kept / path).read_bytes() != content:
            _write_whole(kept / path, content, builds)
    return get_local_kernel(kept)


def _write_whole(path: Path, content: bytes, staging: Path) -> None:
    """Other ranks may be writing and loading the same build, and the loader refuses one with a stray file."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary = staging / uuid.uuid4().hex
    temporary.write_bytes(content)
    temporary.replace(path)
