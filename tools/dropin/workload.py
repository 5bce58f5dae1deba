"""What `dropin bench` needs to know of one case, or of one curve of a sweep."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from types import ModuleType
from typing import Any

from torch import Tensor

from .problem import Problem

Call = Callable[[], list[Tensor]]


@dataclass(frozen=True)
class Peer:
    """Another library's kernel. It is an optional install, and is run on the same inputs as ours."""

    name: str
    module: str
    # Given the imported module, sets up and returns the call that is timed.
    bind: Callable[[ModuleType, Problem], Call]


@dataclass(frozen=True)
class Workload:
    problem: Problem
    flops: float
    bytes: float
    peers: Sequence[Peer]
    use_graph: bool = True
    # The largest relative L2 distance between a peer's output and ours at which their times are compared.
    most_distance: float = 1e-2
    # How many outputs that holds for, from the first on.
    compared_outputs: int = 1
    # Broadcasts against those outputs, and is False where they are padding, in which a peer may leave anything.
    compared_elements: Tensor | None = None
    # Whether those outputs are rows of indices, which a peer may give in any order.
    unordered: bool = False
    # Whether to report each entrant's peak memory.
    measure_memory: bool = False
    # The calls in one timed run, for a kernel as short as the timer's own overhead.
    repeats: int = 1

    def in_order(self, outputs: list[Tensor]) -> list[Tensor]:
        return [output.sort().values for output in outputs] if self.unordered else outputs

    def beside_torch_alone(self) -> "Workload":
        return replace(self, peers=[peer for peer in self.peers if peer.module.partition(".")[0] == "torch"])


@dataclass(frozen=True)
class Curve:
    """One axis of one operation, by the values along it."""

    points: Mapping[Any, Callable[[ModuleType], Workload]]
    # Whether each point has at least the work of those before it. Points that differ in dtype, say, do not.
    grows: bool = True

    @classmethod
    def of(cls, make_workload: Callable[..., Workload], *, grows: bool = True, **axis: Iterable[Any]) -> "Curve":
        """The one keyword names the argument of `make_workload` that varies."""
        ((name, values),) = axis.items()
        return cls({value: partial(make_workload, **{name: value}) for value in values}, grows)
