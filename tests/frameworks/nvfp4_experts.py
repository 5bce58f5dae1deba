"""Random NVFP4 experts as a checkpoint stores them, and their mixture, computed without the kernels."""

import functools

import torch
from torch.nn.functional import gelu, silu

from .nvfp4_weights import Weight

HIDDEN = 48
_ACTIVATIONS = {
    "silu": silu,
    "gelu_tanh": functools.partial(gelu, approximate="tanh"),
    "relu2": lambda x: x.relu() ** 2,
}


class Mixture:
    """No two projections have the same global scale, and an expert's gate and up differ severalfold."""

    def __init__(self, count=4, inner=32, is_gated=True):
        def expert(gain):
            up, down = Weight.random(inner, HIDDEN, 0.1 * gain), Weight.random(HIDDEN, inner, 0.05 * gain)
            gate = {"gate_proj": Weight.random(inner, HIDDEN, 0.03 * gain)} if is_gated else {}
            return {**gate, "up_proj": up, "down_proj": down}

        self.inner, self.experts = inner, [expert(1 + torch.rand(()).item()) for _ in range(count)]

    def tensors(self, method):
        """Each as (expert, projection, key, tensor)."""
        for index, expert in enumerate(self.experts):
            for projection, weight in expert.items():
                stored = weight.for_modelopt() if "modelopt" in method else weight.for_compressed_tensors()
                if "weights only" not in method:
                    stored["input_scale" if "modelopt" in method else "input_global_scale"] = torch.tensor(2.0)
                yield from ((index, projection, key, tensor) for key, tensor in stored.items())

    def assert_gives(self, out, x, ids, weights, **options):
        """Within twice the error that 16-bit intermediates make, and four roundings of the result."""
        exact, rounded = (self._mix(x, ids, weights, dtype, **options) for dtype in (torch.float64, x.dtype))
        assert out.dtype == x.dtype and exact.any()
        allowed = 2 * (rounded - exact).abs().max().item()
        torch.testing.assert_close(out.double(), exact, rtol=4 * torch.finfo(x.dtype).eps, atol=allowed)

    def _mix(self, x, ids, weights, dtype, activation="silu", limit=torch.inf, on_input=False, columns=slice(None)):
        """`columns` are a tensor-parallel rank's part of the inner size."""
        out = torch.zeros(x.shape, dtype=torch.float64)
        for token, route in (ids >= 0).nonzero().tolist():
            expert = {name: weight.values().double() for name, weight in self.experts[ids[token, route]].items()}
            before, after = (weights[token, route], 1) if on_input else (1, weights[token, route])
            row = (x[token].double() * before).to(dtype).double()
            up, act = (expert["up_proj"] @ row).clamp(-limit, limit), _ACTIVATIONS[activation]
            inner = act((expert["gate_proj"] @ row).clamp(max=limit)) * up if "gate_proj" in expert else act(up)
            result = expert["down_proj"][:, columns] @ inner[columns].to(dtype).double()
            out[token] += result.to(dtype).double() * after
        return out


def routed(ids, dtype=torch.bfloat16):
    """Tokens for these ids, the ids, and their weights."""
    ids = torch.tensor(ids, dtype=torch.int32)
    return torch.randn(len(ids), HIDDEN).to(dtype), ids, torch.rand(ids.shape) + 0.25
