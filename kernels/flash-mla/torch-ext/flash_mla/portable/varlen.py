"""Launches of variable-length attention."""

from typing import Any

from torch import Tensor

from .._runtime import Device
from ..shared.sequences import Call
from .pieces import Strided, cut_channels
from .tiles import choose_varlen_tiles
from .varlen_kernels import attend_queries, differentiate_keys, differentiate_queries


def _launch(kernel: Any, call: Call, own: Tensor, tensors: tuple[Tensor, ...], device: Device) -> None:
    q, k, v = (Strided(x, *x.stride()[:2]) for x in call[:3])
    key_dim, value_dim = call.k.shape[2], call.v.shape[2]
    key_pieces, value_pieces = cut_channels(key_dim), cut_channels(value_dim)
    tiles = choose_varlen_tiles(sum(key_pieces + value_pieces), kernel is not attend_queries, device)
    grid, arguments = call.spread(own, tiles.own)
    kernel[grid](
        *arguments, q, k, v, call.scale, *tensors,
        key_dim, *key_pieces, value_dim, *value_pieces, tiles.own, tiles.step,
        num_warps=tiles.warps, num_stages=tiles.stages, enable_fp_fusion=True,
    )  # fmt: skip


def attend(call: Call, out: Tensor, lse: Tensor, device: Device) -> None:
    _launch(attend_queries, call, call.q, (out, lse), device)


def differentiate(
    call: Call, grad: Tensor, statistics: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, device: Device
) -> None:
    _launch(differentiate_queries, call, call.q, (grad, statistics, dq), device)
    _launch(differentiate_keys, call, call.k, (grad, statistics, dk, dv), device)
