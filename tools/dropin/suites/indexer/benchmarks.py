"""The cases of `dropin bench`."""

from collections.abc import Callable
from types import ModuleType

from ...workload import Workload
from . import cache_benchmarks, logits_benchmarks, lookup_benchmarks, selection_benchmarks


def cases() -> dict[str, Callable[[ModuleType], Workload]]:
    parts = (cache_benchmarks, logits_benchmarks, selection_benchmarks, lookup_benchmarks)
    return {name: case for part in parts for name, case in part.benchmarks().items()}
