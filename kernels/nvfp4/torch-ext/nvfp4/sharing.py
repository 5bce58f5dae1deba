"""Layers that read one input, such as attention's q, k and v, as one product.

The layers stay what they were, each with its own state, but their tensors become views of joined ones. While their
parent runs, the first to be called multiplies for all, and the others take their parts if they get the same input.
Whenever anything is not as it was at the joining, each layer multiplies for itself.
"""

from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor, is_grad_enabled, nn
from torch.compiler import is_compiling

from . import checkpoints
from .layouts import TILE_ROWS, round_up
from .modules import NVFP4Linear
from .product.linear import LINEAR, Linear

# Parting the outputs of several rows takes copies. Eagerly, they cost the host more than joining saves. The compiler
# fuses them with what follows, but beyond this many rows a launch is a small part of a product's time.
MOST_COMPILED_ROWS = 64
_INPUT_SCALE = "input_global_scale_bits"


def share_input(module: nn.Module, *names: str) -> None:
    """Run these children of `module`, which are `NVFP4Linear`, as one product when it calls them with one input.

    That applies within a call of `module`, with gradients off, to one row, or up to 64 in compiled code. In that, and
    in inference mode, tensors have no version, so `module` must not change the input in place between the calls.
    """
    if not isinstance(module, nn.Module) or isinstance(module, (nn.Sequential, nn.ModuleList, nn.ModuleDict)):
        raise TypeError(f"module must be an nn.Module, and no container, got {type(module).__name__}")
    layers: list[Any] = [module._modules.get(name) for name in names]
    for name, layer in zip(names, layers, strict=True):
        if not isinstance(layer, NVFP4Linear):
            raise TypeError(f"names must be of NVFP4Linear children, got {name!r}, which is {type(layer).__name__}")
        if layer._round is not None:
            raise ValueError(f"names must be of layers that share no input yet, got {name!r}")
    if len(set(layers)) != len(layers) or len(layers) < 2:
        raise ValueError(f"names must be of two or more different layers, got {names}")
    if len({layer.in_features for layer in layers}) > 1:
        depths = {name: layer.in_features for name, layer in zip(names, layers, strict=True)}
        raise ValueError(f"names must be of layers with the same in_features, got {depths}")
    shared = SharedInput(names, layers)
    # After the layers, so that `to` and `load_state_dict` reach it when they are done with them.
    module.add_module(f"{names[0]}_shared_input", shared)
    module.register_forward_pre_hook(shared.open)
    module.register_forward_hook(shared.round.close, always_call=True)


class Joined(NamedTuple):
    codes: Tensor
    scales: Tensor
    alpha_bits: Tensor


class Round:
    """What the layers know of each other. It does not refer to them, so a model is freed with no garbage collection.

    Eager decoding waits for the host, so `take` and `SharedInput.open` must cost far less than a product's call.
    """

    def __init__(self, sizes: Sequence[int], depth: int) -> None:
        self.sizes, self.depth = tuple(sizes), depth
        # Each layer starts on a tile of scales, so that its part of them is a view.
        self.spans = (*(round_up(size, TILE_ROWS) for size in sizes[:-1]), sizes[-1])
        self.starts = (0, *accumulate(self.spans[:-1]))
        # Whether all layers had one input in the last call. If not, as in cross-attention, the work would be wasted.
        self.pays = True
        # While the parent runs: what to multiply by, and then the first input with the results not yet taken.
        self.operands: tuple[Joined, Tensor | None, dict[int, Tensor], bool] | None = None
        self.held: tuple[Tensor, int | None, torch.dtype, dict[int, Tensor | None]] | None = None

    def take(self, place: int, given: Any, x: Any) -> Tensor | None:
        """A layer's outputs, or None if it must multiply for itself. `x` is `given` after autocast."""
        operands, held = self.operands, self.held
        if operands is None or is_grad_enabled():
            return None
        if held is not None:
            first, version, dtype, parts = held
            is_same = first is given and dtype == x.dtype and (version is None or version == given._version)
            return parts.pop(place, None) if is_same else None
        (codes, scales, alpha), input_scale, biases, is_eager = operands
        if type(x) is not Tensor or x.numel() > self.depth * (1 if is_eager else MOST_COMPILED_ROWS):
            return None
        if self.pays:
            bias = self._joined_bias(biases) if biases else None
            out = LINEAR(Linear(x, codes, scales, alpha, bias, input_scale, True))
            is_plain = is_eager and self.spans == self.sizes
            parts = dict(enumerate(out.unsafe_split_with_sizes(self.sizes, -1) if is_plain else self._parts(out)))
        else:
            parts = dict.fromkeys(range(len(self.sizes)))
        self.held = given, given._version if is_eager and not given.is_inference() else None, x.dtype, parts
        return parts.pop(place, None)

    def close(self, _parent: nn.Module, _arguments: Any, _result: Any) -> None:
        held, self.operands, self.held = self.held, None, None
        if held is not None:
            self.pays = not held[3]

    def _joined_bias(self, biases: dict[int, Tensor]) -> Tensor:
        """At each call: parameters are trained, cast and replaced in ways that would not reach a view."""
        pieces = []
        for place, span in enumerate(self.spans):
            if place not in biases:
                pieces.append(next(iter(biases.values())).new_zeros(span))
            elif gap := span - self.sizes[place]:
                pieces.append(nn.functional.pad(biases[place], (0, gap)))
            else:
                pieces.append(biases[place])
        return torch.cat(pieces)

    def _parts(self, out: Tensor) -> list[Tensor]:
        """Contiguous, as a layer's own outputs are."""
        return [out.narrow(-1, start, size).contiguous() for start, size in zip(self.starts, self.sizes, strict=True)]


class SharedInput(nn.Module):
    """Keeps the layers' tensors joined, and opens a round if they still are. It has no state, and is never called."""

    def __init__(self, names: Sequence[str], layers: Sequence[NVFP4Linear]) -> None:
        super().__init__()
        self.names, self.layers = tuple(names), tuple(layers)
        self.round = Round([layer.out_features for layer in layers], layers[0].in_features)
        self.joined: Joined | None = None
        for place, layer in enumerate(layers):
            layer._round, layer._place = self.round, place
        self._refresh()

    def open(self, parent: Any, _arguments: Any) -> None:
        joined = self.joined
        if joined is None or is_grad_enabled():
            return
        children, biases, is_eager = parent._modules, {}, not is_compiling()
        for place, name, layer, codes, scales, alpha, input_scale, version in self.members:
            # A wrapper or a hook could change the input or the weights between two layers' calls.
            if children.get(name) is not layer or layer._forward_pre_hooks or layer._forward_hooks:
                return
            buffers = layer._buffers
            try:
                if (bias := layer._parameters["bias"]) is not None:
                    biases[place] = bias
                is_intact = (
                    buffers["codes"] is codes
                    and buffers["scales"] is scales
                    and buffers["alpha_bits"] is alpha
                    and buffers[_INPUT_SCALE] is input_scale
                    and (version is None or not is_eager or version == input_scale._version)
                )
            except KeyError:  # a parametrization or pruning has moved one
                return
            if not is_intact:
                return self._release() if is_eager else None
        # Assigning to `.data` moves a tensor, and keeps its identity.
        if is_eager and self.addresses != tuple(map(Tensor.data_ptr, self.tensors)):
            return self._release()
        self.round.held, self.round.operands = None, (joined, input_scale, biases, is_eager)

    def _release(self) -> None:
        """Or these would be a second copy of weights that have moved."""
        self.joined = None
        self.members: tuple[tuple[Any, ...], ...] = ()
        self.tensors: tuple[Tensor, ...] = ()

    def _refresh(self) -> None:
        if not self._can_join():
            return self._release()
        if self.joined is None or not self._are_views_of(self.joined):
            self._release()
            self.joined = self._join()
        for tensor in self.joined:
            # They are no buffers, so CUDA graphs would otherwise copy them at every replay.
            torch._dynamo.mark_static_address(tensor, guard=False)
        members = []
        for place, (name, layer) in enumerate(zip(self.names, self.layers, strict=True)):
            scale = layer.input_global_scale_bits
            # The input scales were compared by value, so a write to one counts.
            version = None if scale is None or scale.is_inference() else scale._version
            members.append((place, name, layer, layer.codes, layer.scales, layer.alpha_bits, scale, version))
        self.members = tuple(members)
        self.tensors = tuple(tensor for layer in self.layers for tensor in layer.buffers(recurse=False))
        self.addresses = tuple(map(Tensor.data_ptr, self.tensors))

    def _can_join(self) -> bool:
        tensors: list[Any] = [layer._buffers.get(key) for layer in self.layers for key in Joined._fields]
        if any(
            type(tensor) is not Tensor or tensor.is_meta or tensor.device != tensors[0].device for tensor in tensors
        ):
            return False
        input_scales = [layer.input_global_scale_bits for layer in self.layers]
        return len({None if scale is None else scale.item() for scale in input_scales}) == 1

    def _are_views_of(self, joined: Joined) -> bool:
        return joined.codes.device == self.layers[0].codes.device and all(
            getattr(layer, key).is_set_to(whole.narrow(0, start, len(getattr(layer, key))))
            for key, whole in joined._asdict().items()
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
        return f"{', '.join(self.names)}, joined={self.joined is not None}"


checkpoints.accept_other_builds(SharedInput, Round, Joined)
