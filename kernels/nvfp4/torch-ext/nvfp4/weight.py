"""`NVFP4Linear.weight`: a read-only tensor that takes no memory, and is decoded by each operation that reads it."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


class DecodedWeight(Tensor):
    """A write would reach only a decoded copy and be lost, so it is refused, through views too."""

    _decode: Callable[[], Tensor]
    _device: torch.device

    def __new__(cls, like: Tensor, device: torch.device, decode: Callable[[], Tensor]) -> "DecodedWeight":
        # A meta tensor that reports another device. Otherwise torch would accept `other.data = weight`, and crash
        # on reading memory that is not there.
        weight = Tensor._make_wrapper_subclass(
            cls,
            like.shape,
            like.stride(),
            like.storage_offset(),
            dtype=like.dtype,
            device=like.device,
            dispatch_device=True,
        )
        weight._decode, weight._device = decode, device
        return weight

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Having this also keeps `nn.TransformerEncoderLayer` off its fused path, which would bypass the layer."""
        if func in _READ_MEMORY:
            return func(args[0]._decode(), *args[1:], **(kwargs or {}))
        if func in _WRITE_MEMORY and isinstance(args[0], cls):
            _refuse(func.__name__)
        with torch._C.DisableTorchFunctionSubclass():
            result = func(*args, **(kwargs or {}))
            if isinstance(args[0] if args else None, cls) and args[0].requires_grad:
                _refuse("requires_grad")
        return result

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.prim.device.default:
            return args[0]._device
        for index, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info is not None and parameter.alias_info.is_write:
                given = args[index] if index < len(args) else kwargs.get(parameter.name)
                if any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                    _refuse(str(func))
        # In inference mode these arrive whole. They may copy or not, and their parts show which.
        if func.is_view and (parts := func.decompose(*args, **kwargs)) is not NotImplemented:
            return parts
        if func.is_view and isinstance(args[0], cls):
            return args[0]._view(lambda tensor: func(tensor, *args[1:], **kwargs))
        args, kwargs = tree_map_only(cls, lambda weight: weight._decode(), (args, kwargs))
        return func(*args, **kwargs)

    def _view(self, take: Callable[[Tensor], Any]) -> Any:
        decode, device = self._decode, self._device
        extent = (
            self.storage_offset() + 1 + sum(size * step for size, step in zip(self.shape, self.stride(), strict=True))
        )
        storage = torch.empty(extent, dtype=self.dtype, device="meta")
        like = take(storage.as_strided(self.shape, self.stride(), self.storage_offset()))
        if isinstance(like, Tensor):
            return DecodedWeight(like, device, lambda: take(decode()))

        def part(index: int) -> DecodedWeight:
            return DecodedWeight(like[index], device, lambda: take(decode())[index])

        return [part(index) for index in range(len(like))]

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self._decode()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._decode().__reduce_ex__(protocol)


_READ_MEMORY = {Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__repr__, Tensor.__format__, Tensor.__dlpack__}
_WRITE_MEMORY = {Tensor.data.__set__, Tensor.data_ptr, Tensor.apply_, Tensor.map_}  # type: ignore[attr-defined]


def _refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"NVFP4Linear.weight is decoded from codes and scales on each read, so {what} cannot reach the layer. "
        "Change weight.clone(), and quantise that with NVFP4Linear.from_linear"
    )
