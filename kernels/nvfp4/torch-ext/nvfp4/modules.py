"""A linear layer with NVFP4 weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from . import checkpoints, reference
from ._runtime import checked_flag
from .layouts import BLOCK, SfLayout, scale_shape
from .operands import FLOATS, check_depth, check_option, checked_global_scale, factor_tensor
from .product.linear import LINEAR, Linear
from .quantization.api import nvfp4_quantize
from .quantization.global_scale import global_scale_of
from .weight import DecodedWeight


def at_most_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def keeping_bits(convert: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """For `Module._apply`. Integers hold bits, so they follow no cast, not even `type()`, which converts them too."""

    def apply(tensor: Tensor) -> Tensor:
        result = convert(tensor)
        return result if tensor.is_floating_point() or result.dtype == tensor.dtype else tensor.to(result.device)

    return apply


class NVFP4Linear(nn.Module):
    """`nn.Linear` with NVFP4 weights. Make one with `from_checkpoint` or `from_linear`.

    The constructor makes a layer of zeros, for `load_state_dict`. With `quantize_input`, the inputs are rounded to
    NVFP4 too, as on FP4 tensor cores. `dtype` is that of `weight` and `bias`; outputs have the inputs' dtype.
    """

    codes: Tensor
    scales: Tensor
    alpha_bits: Tensor
    input_global_scale_bits: Tensor | None
    bias: nn.Parameter | None
    # Defaults of the class, since older pickles hold neither.
    _weight_dtype = torch.bfloat16
    _borrowed_address: int | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        quantize_input: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_depth("in_features", in_features)
        check_option("dtype", dtype, (None, *FLOATS))
        bias, quantize_input = checked_flag("bias", bias), checked_flag("quantize_input", quantize_input)
        self.in_features, self.out_features = in_features, out_features
        self._weight_dtype = dtype or torch.get_default_dtype()
        tiles = scale_shape(out_features, in_features // BLOCK, SfLayout.layout_128x4)
        self.register_buffer("codes", torch.zeros(out_features, in_features // 2, dtype=torch.uint8, device=device))
        self.register_buffer("scales", torch.zeros(tiles, dtype=torch.uint8, device=device))
        # Float32 kept as integers, which `model.half()` leaves alone. It would round them, often to zero.
        self.register_buffer(
            "alpha_bits", torch.ones(out_features, dtype=torch.float32, device=device).view(torch.int32)
        )
        one = torch.ones(1, dtype=torch.float32, device=device).view(torch.int32)
        self.register_buffer("input_global_scale_bits", one if quantize_input else None)
        zeros = torch.zeros(out_features, dtype=dtype or torch.float32, device=device)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_checkpoint(
        cls,
        tensors: checkpoints.Checkpoint,
        *names: str,
        weight_only: bool = False,
        scale_layout: SfLayout | str | None = None,
        high_nibble_first: bool | None = None,
        out_features: int | Sequence[int] | None = None,
    ) -> "NVFP4Linear":
        """Load a layer that ModelOpt, compressed-tensors, ComfyUI, FastVideo, LightX2V or torchao wrote.

        Args:
            tensors: the path of a safetensors file, an index of shards or their folder; a `safe_open` handle; or a
                mapping of tensors. The layer is on their device, and may share its codes with them.
            names: the layer's name, such as "model.layers.0.mlp.up_proj". Several are fused into one layer, whose
                outputs are theirs in order. With none, the tensors' names have no prefix.
            weight_only: leave the inputs in 16 bits, even if the checkpoint has a scale for them.
            scale_layout: "linear" or "128x4", for a checkpoint that does not say how its block scales lie.
            high_nibble_first: likewise, whether the even element is in the high nibble, as in ComfyUI's files.
            out_features: likewise, the number of rows before the writer padded them, or one for each name.
        """
        layers = checkpoints.read_layers(
            tensors, names or [""], weight_only, scale_layout, high_nibble_first, out_features
        )
        weights = checkpoints.assemble(layers)
        return cls._holding(weights, torch.bfloat16 if weights.bias is None else weights.bias.dtype)

    @classmethod
    def from_linear(cls, linear: nn.Linear, input_global_scale: Tensor | float | None = None) -> "NVFP4Linear":
        """Quantise a layer's weights, which must be finite and on a GPU.

        With `input_global_scale`, usually 2688 over the largest input seen in calibration, inputs are quantised too.
        A float64 layer gives a float32 one.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        check_depth("linear.weight", linear.in_features)
        weight = at_most_float32(linear.weight.detach()).contiguous()
        global_scale = global_scale_of("linear.weight", weight)
        product, input_scale = global_scale, None
        if input_global_scale is not None:
            checked = checked_global_scale("input_global_scale", input_global_scale, weight.device)
            input_scale = factor_tensor(checked, weight.device).clone()
            product = global_scale * input_scale
        alpha = (1 / product).expand(linear.out_features).contiguous()
        bias = None
        if linear.bias is not None:
            bias = at_most_float32(linear.bias.detach()).clone().requires_grad_(linear.bias.requires_grad)
        if not weight.is_meta:
            if bias is not None:
                checkpoints.check_bias("linear.bias", bias)
            if input_scale is not None:
                checkpoints.check_positive("input_global_scale", input_scale)
                checkpoints.check_positive("1 / (input_global_scale * the weights' global scale)", alpha)
        codes, scales = nvfp4_quantize(weight, global_scale)
        dtype = weight.dtype if weight.dtype in FLOATS else torch.bfloat16
        return cls._holding(checkpoints.Weights(codes, scales, alpha, bias, input_scale), dtype)

    @classmethod
    def _holding(cls, weights: checkpoints.Weights, dtype: torch.dtype) -> "NVFP4Linear":
        codes, scales, alpha, bias, input_scale, borrows_codes = weights
        layer = cls(2 * codes.shape[1], codes.shape[0], bias is not None, input_scale is not None, "meta")
        layer.codes, layer.scales, layer.alpha_bits = codes, scales, alpha.view(torch.int32)
        layer._weight_dtype = dtype
        if borrows_codes:
            layer._borrowed_address = codes.data_ptr()
        if input_scale is not None:
            layer.input_global_scale_bits = input_scale.view(torch.int32)
        if bias is not None:
            layer.bias = nn.Parameter(bias, bias.requires_grad)
        return layer

    def to_checkpoint(self, name: str = "") -> dict[str, Tensor]:
        """The layer's tensors under `name`, as compressed-tensors stores them. They may share its memory."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a string, got {name!r}")
        alpha, bits = self.alpha_bits.view(torch.float32), self.input_global_scale_bits
        input_scale = None if bits is None else bits.view(torch.float32)
        return checkpoints.export_layer(
            checkpoints.Weights(self.codes, self.scales, alpha, self.bias, input_scale), name
        )

    @property
    def weight(self) -> Tensor:
        """Read-only [N, K]. Its shape, dtype and device cost nothing; an operation on its values decodes them."""
        codes, scales, dtype = self.codes, self.scales, self._weight_dtype
        alpha_bits, input_bits = self.alpha_bits, self.input_global_scale_bits

        def decode() -> Tensor:
            alpha = alpha_bits.view(torch.float32)
            if input_bits is not None:
                alpha = alpha * input_bits.view(torch.float32)
            # Not the kernel: a layer may be read on the CPU.
            return reference.e2m1_and_ufp8sf_scale_to_float(codes, scales, alpha).to(dtype)

        if torch.compiler.is_compiling():
            return decode()  # which the compiler drops, unless the values are used
        like = torch.empty(self.out_features, self.in_features, dtype=dtype, device="meta")
        return DecodedWeight(like, codes.device, decode)

    def forward(self, x: Any = None, *, input: Tensor | None = None) -> Tensor:
        """`input` is `nn.Linear`'s name for `x`."""
        if input is not None:
            if x is not None:
                raise TypeError("x and input are one argument, but both were given")
            x = input
        if _is_any_autocast_enabled() and torch.is_autocast_enabled(x.device.type):
            x = x.to(torch.get_autocast_dtype(x.device.type))
        # Reading the five as attributes would take a tenth of the call's time.
        buffers = self._buffers
        try:
            codes, scales, alpha = buffers["codes"], buffers["scales"], buffers["alpha_bits"]
            bias, input_scale = self._parameters["bias"], buffers["input_global_scale_bits"]
        except KeyError:  # a parametrization, pruning or sharding has moved one
            codes, scales, alpha = self.codes, self.scales, self.alpha_bits
            bias, input_scale = self.bias, self.input_global_scale_bits
        return LINEAR(Linear(x, codes, scales, alpha, bias, input_scale, True))

    def register_parameter(self, name: str, param: nn.Parameter | None) -> None:
        if name == "weight":
            raise AttributeError("NVFP4Linear.weight cannot be replaced or tied: make a new layer with from_linear")
        super().register_parameter(name, param)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "NVFP4Linear":
        """`weight` follows every cast."""
        # On the CPU for a layer on the meta device, out of which nothing can be copied.
        device = "cpu" if self.codes.is_meta else self.codes.device
        dtype = fn(torch.empty(0, dtype=self._weight_dtype, device=device)).dtype
        super()._apply(keeping_bits(fn), recurse)
        self._weight_dtype = dtype
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if prefix and checkpoints.is_saving_pretrained():
            destination[f"{prefix}weight"] = checkpoints.weight_marker(self.codes.device)

    def _load_from_state_dict(self, state_dict: Any, prefix: str, *arguments: Any) -> None:
        if checkpoints.is_weight_marker(state_dict.get(f"{prefix}weight")):
            del state_dict[f"{prefix}weight"]  # torch has made a copy of the caller's
        try:
            checkpoints.check_state(state_dict, prefix, self._buffers, (self.out_features, self.in_features))
        except ValueError as error:
            arguments[-1].append(str(error))  # torch's list of errors, which it raises together
            return
        if self._borrowed_address and self._borrowed_address == self.codes.data_ptr():
            # Or the copy would also change the checkpoint, and other layers made from it.
            self.codes, self._borrowed_address = self.codes.clone(), None
        super()._load_from_state_dict(state_dict, prefix, *arguments)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, quantize_input={self.input_global_scale_bits is not None}"


checkpoints.accept_other_builds(NVFP4Linear)
