"""The choice of path for sparse attention. Prefill is decode with one token a request and an unquantised cache."""

import torch
from torch import Tensor

from . import _runtime, portable
from .scope import KeyScope


def attend(
    q: Tensor,
    scopes: tuple[KeyScope, ...],
    scale: float,
    sink: Tensor | None,
    out: Tensor,
    max_logits: Tensor | None,
    lse: Tensor,
) -> None:
    """Fill contiguous outputs from checked inputs: q is [b, s_q, h_q, d], and only prefill has `max_logits`."""
    device = _runtime.describe_device(q.device)
    launch = portable.attend
    if _runtime.hopper_allowed(device):
        from . import hopper

        if hopper.can_attend(q, scopes):
            launch = hopper.attend
    if q.numel() > 0:
        with torch.cuda.device_of(q):
            launch(q, scopes, scale, sink, out, max_logits, lse, device)
