"""Making the upstreams' import paths lead to these kernels.

Each upstream has a file here whose `ALIASES` maps a module's path to an `Alias`. A table imports no torch and no
framework at its top: its functions do that when they run.

    ALIASES = {
        "server.ops.mla": Alias(
            "flash-mla",
            # Replaced by the kernel's exports of these names. A call that ours cannot take goes to the original.
            names=("flash_mla_sparse_fwd", "decode"),
            # For a name whose call differs from ours: `(kernel, original) -> function`. Give that function the
            # upstream's parameters and no catch-all, so that a new keyword is noticed. It raises
            # NotImplementedError, before it writes anything, to hand a call back.
            adapters={"decode": _decode},
            # For a name whose original should sometimes keep every call: each is `() -> reason or None`, asked at the
            # first call, since looking at the GPU any sooner would break a server that forks. `CallsWith` narrows one.
            left={"decode": (_faster_on_blackwell,)},
            # Gates and the like, replaced outright with no handing back: `(kernel, original) -> anything`.
            overrides={"is_supported": lambda kernel, original: lambda: (True, None)},
            # Runs last, once the module has been imported: `(module) -> None`.
            hook=_register_backend,
        ),
    }

`original` is None where the module lacks the name. `Alias` describes the other fields.

A replacement shows the original's signature and attributes. To bind a framework's calls to what really takes them, use
`replacement_of(function).ours`.
"""

from collections.abc import Iterable

from . import deep_gemm, fastvideo, flash_mla, flashinfer, sgl_kernel, sglang, sglang_indexer, vllm, vllm_indexer
from .finder import Finder

_TABLES = (flash_mla, sgl_kernel, sglang, sglang_indexer, vllm, vllm_indexer, fastvideo, flashinfer, deep_gemm)
ALIASES = {path: alias for table in _TABLES for path, alias in table.ALIASES.items()}

_TRANSFORMERS = "transformers"
PACKAGES = tuple(dict.fromkeys(path.partition(".")[0] for path in ALIASES))
_FINDER = Finder(PACKAGES)


def install(*names: str) -> None:
    """Give the upstreams' modules these kernels' functions, whether or not the upstreams are installed.

    An installed upstream keeps the rest of its names, and gets back any call that the kernels cannot take.

    Args:
        names: kernels, such as "flash-mla", or import paths, such as "flashinfer". With none, all of them.
            "transformers", which counts only when named, makes `from_pretrained` keep NVFP4 checkpoints in 4 bits.
    """
    wanted = f"names must be {_TRANSFORMERS}, kernels or import paths"
    paths = {path for name in names if name != _TRANSFORMERS for path in paths_of(name, wanted)}
    if _TRANSFORMERS in names:
        from ..adapters.transformers.nvfp4.registration import register

        register()
    install_paths(paths if names else ALIASES)


def install_paths(paths: Iterable[str]) -> None:
    _FINDER.add({path: ALIASES[path] for path in paths})


def paths_of(name: str, wanted: str) -> list[str]:
    """`wanted` begins the error."""
    paths = [path for path, alias in ALIASES.items() if name == alias.kernel or f"{path}.".startswith(f"{name}.")]
    if not paths:
        known = sorted({name for path, alias in ALIASES.items() for name in (alias.kernel, path.partition(".")[0])})
        raise ValueError(f"{wanted}: any of {', '.join(known)} or their modules, got {name!r}")
    return paths
