"""What every path gets, and the records that its kernels read."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand, Strided, unaligned, varying
from ..layouts import Matrix, round_up
from ..product.scratch import Scratch, chunks_within
from ..quantization.decoder import Source

_SCRATCH_BYTES = 512 << 20
_PADDED = 256  # a path may round its channels up to a multiple of this


class Ending(NamedTuple):
    """What follows a product. A constexpr."""

    alphas: int  # 2 where the columns are a gate's and up's in turn
    activation: str | None


class Projection(NamedTuple):
    """Of all experts, contiguous."""

    codes: Operand  # [experts, columns, depth / 2]
    scales: Operand
    alpha: Operand  # [experts, alphas]
    activation: str | None = None
    limit: float | None = None

    @property
    def columns(self) -> int:
        return self.codes.shape[1]

    @property
    def depth(self) -> int:
        return 2 * self.codes.shape[2]

    @property
    def ending(self) -> Ending:
        return Ending(self.alpha.shape[1], self.activation)

    @property
    def stacked(self) -> Matrix:
        return Matrix(self.codes.view(-1, self.codes.shape[2]), self.scales.view(-1))


class Layer(NamedTuple):
    """A checked call, with some tokens, routes, experts and channels."""

    x: Operand
    ids: Operand  # contiguous, as are the next
    mix: Operand
    up: Projection
    down: Projection
    first_expert: int
    total_experts: int
    out: Operand
    scratch: Scratch

    @property
    def routes(self) -> Any:
        return self.ids.numel()

    @property
    def experts(self) -> int:
        return self.up.codes.shape[0]

    def chunks(self) -> Iterator["Layer"]:
        """Of tokens, few enough for their routes' activations to fit in the scratch."""
        channels = round_up(self.up.depth, _PADDED) + round_up(self.down.depth, _PADDED)
        for tokens in chunks_within(self.x.shape[0], 2 * channels * self.ids.shape[1], _SCRATCH_BYTES):
            yield self._replace(x=self.x[tokens], ids=self.ids[tokens], mix=self.mix[tokens], out=self.out[tokens])

    def take(self, purpose: str, channels: int) -> Operand:
        """Scratch with a row for each route."""
        return self.scratch.take(purpose, (self.routes, channels), self.x.dtype)

    def is_within(self, rows: int) -> bool:
        """Whether an expert has at most so many routes on average."""
        return self.routes <= rows * self.total_experts


class Routes(NamedTuple):
    """Route r is choice `r % k` of token `r // k`."""

    ids: Any
    count: Any
    k: Any
    first_expert: Any
    experts: Any

    @classmethod
    def of(cls, call: Layer) -> "Routes":
        return cls(unaligned(call.ids), *varying((call.routes, call.ids.shape[1], call.first_expert, call.experts)))


class Weights(NamedTuple):
    """A `Projection`, as a kernel's argument."""

    source: Any  # None where TMA loads them
    alpha: Any
    limit: Any
    columns: Any
    depth: Any
    channels: Any  # of the results

    @classmethod
    def of(cls, projection: Projection, source: Source | None) -> "Weights":
        sizes = projection.columns, projection.depth, projection.columns // projection.ending.alphas
        return cls(source, unaligned(projection.alpha), projection.limit, *sizes)


@triton.jit
def is_here(routes: Routes, ids: tl.tensor) -> tl.tensor:
    return (ids >= routes.first_expert) & (ids < routes.first_expert + routes.experts)


@triton.jit
def source_of(weights: Weights, expert: tl.tensor) -> Source:
    """One expert's codes and scales, in bytes or in words. Gluon may call it too."""
    codes, scales = weights.source
    TILE: tl.constexpr = 512 * 8 // scales.dtype.element_ty.primitive_bitwidth
    tiles = (weights.columns + 127) // 128 * ((weights.depth + 63) // 64)
    first = codes.data + expert.to(tl.int64) * weights.columns * codes.strides[0]
    return Source(Strided(first, codes.strides), scales + expert.to(tl.int64) * tiles * TILE)
