"""Loading a kernel from this package's own sources, with no Hub."""

import functools
import json
import shutil
import tempfile
from pathlib import Path
from types import ModuleType

from .build import variants_of
from .files import Files, differences, write_folder, write_whole
from .project import ROOT, Kernel, kernel_names


@functools.cache
def load(name: str) -> ModuleType:
    """The module that `get_kernel` would give for a kernel such as "flash-mla". Its build is kept for later runs."""
    if name not in kernel_names():
        raise ValueError(f"name must be one of {', '.join(kernel_names())}, got {name!r}")
    # Imported late, so that `import dropin` stays quick.
    from .requirements import require_torch_and_triton

    require_torch_and_triton()
    import triton
    from kernels import get_local_kernel

    from .loading import variant_name

    if triton.knobs.runtime.interpret:
        from .interpreter import repair

        repair()
    return get_local_kernel(stored(name, variants_of(Kernel.read(ROOT / "kernels" / name))[variant_name()]))


def stored(name: str, files: Files) -> Path:
    """A folder that holds just this build: in the cache, or if that cannot be written, for this process alone."""
    from huggingface_hub.constants import HF_ASSETS_CACHE

    builds = Path(HF_ASSETS_CACHE, "dropin-kernels", "builds", name).expanduser().absolute()
    kept = builds / json.loads(files["metadata.json"])["id"]
    try:
        _repair(kept, files)
    except OSError:
        return _temporary(files)
    return kept


def _repair(folder: Path, files: Files) -> None:
    """Ranks on other hosts may be writing and loading the same build, so it takes no lock and goes file by file."""
    strays, wrong = differences(folder, files)
    # The loader refuses a build with a stray file, so ours are staged outside it too.
    for stray in strays:
        if stray.is_dir() and not stray.is_symlink():
            shutil.rmtree(stray)
        else:
            stray.unlink(missing_ok=True)
    for path in wrong:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        write_whole(folder / path, files[path], staging=folder.parent)


def _temporary(files: Files) -> Path:
    from multiprocessing.util import Finalize

    folder = Path(tempfile.mkdtemp(prefix="dropin-build-"))
    # A kernel reads its sources for as long as it runs. Unlike with `atexit`, a forked child's exit leaves them.
    Finalize(None, shutil.rmtree, (folder,), {"ignore_errors": True}, exitpriority=0)
    write_folder(folder, files)
    return folder
