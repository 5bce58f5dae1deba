"""The choice of path for latent attention. Prefill is sparse decode with one token a request and pages of one key."""

import torch
from torch import Tensor

from . import _runtime, portable
from .scope import KeyScope, PagedKeys


def attend(
    q: Tensor,
    scopes: tuple[KeyScope, ...],
    scale: float,
    sink: Tensor | None,
    out: Tensor,
    max_logits: Tensor | None,
    lse: Tensor,
    may_split: bool = True,
) -> None:
    """Fill contiguous outputs from checked inputs: q is [b, s_q, h_q, d], and only prefill has `max_logits`.

    How a token's keys are split among programs depends on the whole batch, and decides the order of their sum.
    """
    device = _runtime.describe_device(q.device)
    launch = portable.attend
    if _runtime.hopper_allowed(device):
        from . import hopper

        if hopper.can_attend(q, scopes):
            launch = hopper.attend
    if q.numel() > 0:
        with torch.cuda.device_of(q):
            launch(q, scopes, scale, sink, out, max_logits, lse, may_split, device)


def attend_dense(
    q: Tensor, keys: PagedKeys, scale: float, causal_tokens: int, out: Tensor, lse: Tensor, may_split: bool
) -> None:
    """Likewise, with q as [b, h_kv, rows, d].

    The rows form `causal_tokens` equal runs. The last run sees every key, and each earlier one a key fewer.
    """
    device = _runtime.describe_device(q.device)
    launch = portable.attend_dense
    if _runtime.hopper_allowed(device):
        from . import hopper

        if hopper.can_attend(q, (keys,)):
            launch = hopper.attend_dense
    if q.numel() > 0:
        with torch.cuda.device_of(q):
            launch(q, keys, scale, causal_tokens, out, lse, may_split, device)
