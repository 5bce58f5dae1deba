"""What the host can tell of a call's sequences, by which each path chooses its tiles."""

from typing import NamedTuple

from .._runtime import cdiv
from .calls import Call


class Shape(NamedTuple):
    """A call as the host sees it. It cannot read the lengths, so it goes by their means."""

    batch: int
    queries: int
    keys: int
    kv_heads: int
    group: int
    key_dim: int
    value_dim: int
    causal: bool

    @classmethod
    def of(cls, call: Call) -> "Shape":
        (total_q, heads, key_dim), (total_k, kv_heads, value_dim) = call.q.shape, call.v.shape
        batch = max(call.q_offsets.shape[0] - 1, 1)
        means = cdiv(total_q, batch), cdiv(total_k, batch)
        return cls(batch, *means, kv_heads, heads // kv_heads, int(key_dim), int(value_dim), call.causal)

    @property
    def is_triangle(self) -> bool:
        """Whether tiles' loops range from short to long."""
        return self.causal and 2 * self.queries > self.keys
