"""What `dropin bench` needs to know of one case."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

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
    # Whether to report each entrant's peak memory.
    measure_memory: bool = False
    # The calls in one timed run, for a kernel as short as the timer's own overhead.
    repeats: int = 1
