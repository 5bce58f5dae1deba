"""The one place where a kernel is launched: by Triton's own launcher for the binary, or by its interpreter."""

import copy
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import triton

from . import device as devices
from .binaries import compiled, tensor_descriptor
from .device import is_tested
from .steps import Descriptor, Launch, rebuilt

# Each is shown a plan's launches at every run, before anything is allocated or written.
WATCHERS: list[Callable[[Launch], object]] = []

# For each descriptor of a binary. It covers the weights of a large model's layers.
_KEPT_TENSOR_MAPS = 2048


class Launcher(NamedTuple):
    """Call `run(*grid, stream, *handles, *arguments)`, with an address for each pointer."""

    run: Callable[..., None]
    handles: tuple[Any, ...]
    takes_a_tuple: bool  # of the arguments
    signature: dict[str, Any]  # the arguments' types, nested as they are; a "constexpr" is not read
    # For each descriptor in order: (address, shape, strides) -> its argument.
    tensor_maps: Sequence[Callable[..., tuple[Any, ...]]]
    binary: Any  # which unloads the function when it is freed


def show(launches: Sequence[Launch]) -> None:
    for watch in list(WATCHERS):
        for launch in launches:
            watch(launch)


def interpret(launch: Launch, grid: tuple[int, ...], *arguments: Any) -> None:
    launch.kernel[grid](*arguments, **launch.options)


def launcher_of(launch: Launch) -> Launcher:
    """Compile and load a launch's binary on the current device, unless that has been done."""
    binary = compiled(launch)
    if triton.knobs.runtime.override_arch:  # Triton itself goes by the real card
        limit = devices.describe_device(torch.device("cuda", torch.cuda.current_device())).shared_memory
        if binary.metadata.shared > limit:
            raise triton.OutOfResources(binary.metadata.shared, limit, "shared memory")
    if not hasattr(binary, "_dropin_launcher"):
        descriptors = _descriptors(tuple(launch.arguments.values()))
        loaded = _taking_tensor_maps(binary) if descriptors else binary
        encodings = binary.metadata.tensordesc_meta if descriptors else ()
        tensor_maps = [_tensor_maps(*pair) for pair in zip(descriptors, encodings, strict=True)]
        binary._dropin_launcher = Launcher(*_entry_point(loaded), binary.src.signature, tensor_maps, loaded)
    return binary._dropin_launcher


def _entry_point(binary: Any) -> tuple[Callable[..., None], tuple[Any, ...], bool]:
    """The C function under Triton's launcher, where that is known and the Python around it has nothing to add."""
    launcher, metadata = binary.run, binary.metadata  # this loads the binary
    settings = (binary.packed_metadata, None, None, None)  # no metadata or hooks for a profiler
    is_known = metadata.target.backend == "cuda" and is_tested(triton.__version__)
    if not is_known or metadata.global_scratch_size or metadata.profile_scratch_size or metadata.instrumentation_mode:
        return launcher, (binary.function, *settings), False
    leading, no_scratch = (binary.function, launcher.launch_cooperative_grid, launcher.launch_pdl), (None, None)
    if hasattr(launcher, "kernel_signature"):  # from Triton 3.7
        types = (launcher.arg_annotations, launcher.kernel_signature)
        return launcher.launch, (*leading, *settings, *no_scratch, *types), True
    return launcher.launch, (*leading, *no_scratch, *settings), False


def _descriptors(value: Any) -> list[Descriptor]:
    if isinstance(value, tuple):
        return [descriptor for field in value for descriptor in _descriptors(field)]
    return [value] if isinstance(value, Descriptor) else []


def _taking_tensor_maps(binary: Any) -> Any:
    """The binary, with a launcher that takes encoded descriptors. Triton's would encode them at every launch."""

    def expanded(kind: Any) -> Any:
        if isinstance(kind, tuple):
            return rebuilt(kind, map(expanded, kind))
        if not kind.startswith("tensordesc"):
            return kind
        rank = kind[: kind.index("]")].count(",") + 1
        return ("nvTmaDesc", *["i32"] * rank, *["i64"] * rank)

    twin = copy.copy(binary)
    twin.src = copy.copy(binary.src)
    twin.src.signature = {name: expanded(kind) for name, kind in binary.src.signature.items()}
    twin.metadata = binary.metadata._replace(tensordesc_meta=None)
    return twin


def _tensor_maps(descriptor: Descriptor, encoding: dict[str, Any]) -> Callable[..., tuple[Any, ...]]:
    from triton.backends.nvidia.driver import make_tensordesc_arg

    # From Triton 3.8 it has a third parameter, which it ignores.
    unused = (None,) * (len(inspect.signature(make_tensordesc_arg).parameters) - 2)

    @functools.lru_cache(_KEPT_TENSOR_MAPS)
    def encode(address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[Any, ...]:
        # A thread whose first CUDA work is ours has no context yet. Triton's launcher sees to that, but not this.
        make_context_current()
        return tuple(make_tensordesc_arg(tensor_descriptor(descriptor, address, shape, strides), encoding, *unused))

    return encode


def make_context_current() -> None:
    torch.cuda.set_device(torch.cuda.current_device())
