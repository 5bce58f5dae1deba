"""A linear layer with NVFP4 weights."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled

from . import checkpoints
from .layouts import BLOCK, SfLayout, scale_shape
from .operands import check_depth, checked_global_scale, factor_tensor
from .product.linear import LINEAR, Linear
from .quantization.api import nvfp4_quantize

_LARGEST_VALUE = 6 * 448


class NVFP4Linear(nn.Module):
    """`nn.Linear` for bfloat16 or float16 inputs. Make one with `from_checkpoint` or `from_linear`.

    The constructor makes a layer of zeros, for `load_state_dict`. With `quantize_input`, the inputs are rounded to
    NVFP4 too, as on FP4 tensor cores.
    """

    codes: Tensor
    scales: Tensor
    alpha_bits: Tensor
    input_global_scale_bits: Tensor | None
    bias: nn.Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        quantize_input: bool = False,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        check_depth("in_features", in_features)
        self.in_features, self.out_features = in_features, out_features
        tiles = scale_shape(out_features, in_features // BLOCK, SfLayout.layout_128x4)
        self.register_buffer("codes", torch.zeros(out_features, in_features // 2, dtype=torch.uint8, device=device))
        self.register_buffer("scales", torch.zeros(tiles, dtype=torch.uint8, device=device))
        # Float32 kept as integers, which `model.half()` leaves alone. It would round them, often to zero.
        self.register_buffer(
            "alpha_bits", torch.ones(out_features, dtype=torch.float32, device=device).view(torch.int32)
        )
        one = torch.ones(1, dtype=torch.float32, device=device).view(torch.int32)
        self.register_buffer("input_global_scale_bits", one if quantize_input else None)
        zeros = torch.zeros(out_features, dtype=torch.float32, device=device)
        self.register_parameter("bias", nn.Parameter(zeros) if bias else None)

    @classmethod
    def from_checkpoint(cls, tensors: Mapping[str, Tensor], *names: str, weight_only: bool = False) -> "NVFP4Linear":
        """Load a layer of a ModelOpt or compressed-tensors checkpoint, on the device of its tensors.

        Args:
            tensors: the checkpoint, such as what `safetensors.torch.load_file` returns.
            names: the layer's name, such as "model.layers.0.mlp.up_proj". Several are fused into one layer, whose
                outputs are theirs in order. With none, the tensors' names have no prefix.
            weight_only: leave the inputs in 16 bits, even if the checkpoint has a scale for them.
        """
        layer = checkpoints.fuse({name: checkpoints.read_layer(tensors, name, weight_only) for name in names or [""]})
        return cls._holding(layer.codes, checkpoints.tiled(layer.scales), *layer[2:])

    @classmethod
    def from_linear(cls, linear: nn.Linear, input_global_scale: Tensor | float | None = None) -> "NVFP4Linear":
        """Quantise a layer's weights, which must be on a GPU.

        With `input_global_scale`, usually 2688 over the largest input seen in calibration, inputs are quantised too.
        """
        if not isinstance(linear, nn.Linear):
            raise TypeError(f"linear must be an nn.Linear, got {type(linear).__name__}")
        check_depth("linear.weight", linear.in_features)
        weight = linear.weight.detach().contiguous()
        largest = weight.abs().max().float()
        product = global_scale = torch.where(largest > 0, _LARGEST_VALUE / largest, 1)
        if input_global_scale is not None:
            checked = checked_global_scale("input_global_scale", input_global_scale, weight.device)
            input_global_scale = factor_tensor(checked, weight.device)
            product = global_scale * input_global_scale
        codes, scales = nvfp4_quantize(weight, global_scale)
        return cls._holding(codes, scales, 1 / product, linear.bias, input_global_scale)

    @classmethod
    def _holding(
        cls, codes: Tensor, scales: Tensor, alpha: Tensor, bias: Tensor | None, input_global_scale: Tensor | None
    ) -> "NVFP4Linear":
        layer = cls(2 * codes.shape[1], codes.shape[0], bias is not None, input_global_scale is not None, "meta")
        layer.codes, layer.scales = codes, scales
        layer.alpha_bits = alpha.expand(layer.out_features).contiguous().view(torch.int32)
        if input_global_scale is not None:
            layer.input_global_scale_bits = input_global_scale.clone().view(torch.int32)
        if bias is not None:
            layer.bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return layer

    def forward(self, x: Tensor) -> Tensor:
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

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        return f"{sizes}, bias={self.bias is not None}, quantize_input={self.input_global_scale_bits is not None}"
