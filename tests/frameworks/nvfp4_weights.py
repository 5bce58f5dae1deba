"""Random NVFP4 weights as a checkpoint stores them, and their values, decoded without the kernels."""

from typing import NamedTuple

import torch

_E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


class Weight(NamedTuple):
    codes: torch.Tensor
    scales: torch.Tensor
    factor: torch.Tensor

    @classmethod
    def random(cls, rows, depth, factor):
        """Its values are of about `factor`'s size, times three."""
        codes = torch.randint(256, (rows, depth // 2), dtype=torch.uint8)
        return cls(codes, (torch.rand(rows, depth // 16) + 0.5).to(torch.float8_e4m3fn), torch.tensor(factor))

    def values(self):
        elements = _E2M1[torch.stack([self.codes & 15, self.codes >> 4], -1).flatten(1).long()]
        return elements * self.scales.float().repeat_interleave(16, 1) * self.factor

    def for_modelopt(self):
        return {"weight": self.codes, "weight_scale": self.scales, "weight_scale_2": self.factor}

    def for_compressed_tensors(self):
        return {"weight_packed": self.codes, "weight_scale": self.scales, "weight_global_scale": 1 / self.factor}


def assert_is_product(out, x, weights, bias=None):
    """Within one rounding to 16 bits of the fused layer's exact result."""
    exact = x.double() @ torch.cat([weight.values() for weight in weights]).double().T + (0 if bias is None else bias)
    assert out.dtype == x.dtype
    torch.testing.assert_close(out.double(), exact, rtol=torch.finfo(x.dtype).eps, atol=1e-4)
