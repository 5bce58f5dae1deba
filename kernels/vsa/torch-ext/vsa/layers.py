"""Layers for `kernels.kernelize`."""

from collections.abc import Sequence

from torch import Tensor, nn

from .video.api import video_attention


class VideoAttention(nn.Module):
    """`video_attention`, with tiles of 4 x 4 x 4."""

    has_backward = True
    can_torch_compile = True

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], sparsity: float, gate: Tensor | float | None = None
    ) -> Tensor:
        return video_attention(q, k, v, grid, sparsity, gate)
