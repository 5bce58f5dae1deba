"""Making layers' tensors views of joined ones, and keeping them so."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..modules import NVFP4Linear
from .round import Joined, Member, Round, SharingLinear, fingerprint_of, occasion_as_shape


def share_input(module: nn.Module, *names: str) -> None:
    """Run these children of `module`, which are `NVFP4Linear`, as one product when a `forward` gives them one input.

    Name first the one that is called first. It applies with gradients and autocast off, to one row, or to up to 64 in
    compiled code. In eager inference mode, the `forward` must not change the input in place between the calls.
    """
    if not isinstance(module, nn.Module) or isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
        raise TypeError(f"module must be an nn.Module, and no container, got {type(module).__name__}")
    layers: list[Any] = [module._modules.get(name) for name in names]
    for name, layer in zip(names, layers, strict=True):
        if isinstance(layer, SharingLinear):
            raise ValueError(f"names must be of layers that share no input yet, got {name!r}")
        if type(layer) is not NVFP4Linear:
            raise TypeError(f"names must be of NVFP4Linear children, got {name!r}, which is {type(layer).__name__}")
    if len(set(layers)) != len(layers) or len(layers) < 2:
        raise ValueError(f"names must be of two or more different layers, got {names}")
    if len({layer.in_features for layer in layers}) > 1:
        depths = {name: layer.in_features for name, layer in zip(names, layers, strict=True)}
        raise ValueError(f"names must be of layers with the same in_features, got {depths}")
    # After the layers, so that `to` and `load_state_dict` reach it when they are done with them.
    module.add_module(f"{names[0]}_shared_input", SharedInput(names, layers))


class SharedInput(nn.Module):
    """Joins the layers again after they are moved, loaded or copied. It has no state, and is never called."""

    def __init__(self, names: Sequence[str], layers: Sequence[Any]) -> None:
        super().__init__()
        self.names, self.layers = tuple(names), tuple(layers)
        self.round = Round([layer.out_features for layer in layers])
        for place, layer in enumerate(layers):
            layer.__class__, layer._round, layer._place = SharingLinear, self.round, place
        self._refresh()

    def _refresh(self) -> None:
        joined = self.round.joined
        self.round.release()
        if not self._can_join():
            return
        if joined is None or not self._are_views_of(joined):
            del joined  # before its successor is allocated
            joined = self._join()
        torch.compiler.allow_in_graph(occasion_as_shape)  # not on import, which the compiler's own would slow
        for tensor in joined:
            # They are no buffers, so CUDA graphs would otherwise copy them at every replay.
            torch._dynamo.mark_static_address(tensor, guard=False)
        self.round.joined, self.round.members = joined, tuple(map(_member, self.layers))
        self.round.has_bias = any(member.bias is not None for member in self.round.members)

    def _can_join(self) -> bool:
        if any(type(layer) is not SharingLinear or "bias" not in layer._parameters for layer in self.layers):
            return False  # parametrized or pruned
        tensors = [tensor for layer in self.layers for tensor in layer.buffers(recurse=False)]
        if any(type(each) is not Tensor or each.is_meta or each.device != tensors[0].device for each in tensors):
            return False
        input_scales = [layer.input_global_scale_bits for layer in self.layers]
        return len({None if scale is None else scale.item() for scale in input_scales}) == 1

    def _are_views_of(self, joined: Joined) -> bool:
        return joined[0].device == self.layers[0].codes.device and all(
            getattr(layer, key).is_set_to(whole.narrow(0, start, len(getattr(layer, key))))
            for key, whole in zip(Joined._fields, joined, strict=True)
            for layer, start in zip(self.layers, self.round.starts, strict=True)
        )

    @torch.inference_mode(False)
    def _join(self) -> Joined:
        wholes = []
        for key in Joined._fields:
            last = getattr(self.layers[-1], key)
            whole = last.new_zeros(self.round.starts[-1] + len(last), *last.shape[1:])
            for layer, start in zip(self.layers, self.round.starts, strict=True):
                own = getattr(layer, key)
                setattr(layer, key, whole.narrow(0, start, len(own)).copy_(own))
            wholes.append(whole)
        return Joined(*wholes)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "SharedInput":
        self._refresh()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._refresh()

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A deep copy has new addresses, and a pickle may have parted the views."""
        super().__setstate__(state)
        self._refresh()

    def extra_repr(self) -> str:
        return f"{', '.join(self.names)}, joined={self.round.joined is not None}"


def _member(layer: Any) -> Member:
    tensors = layer.codes, layer.scales, layer.alpha_bits, layer.input_global_scale_bits
    return Member(*tensors, layer.bias, fingerprint_of(*tensors))
