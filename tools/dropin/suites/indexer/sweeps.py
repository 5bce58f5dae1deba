"""The curves of `dropin bench --sweep`."""

from ...workload import Curve
from . import cache_benchmarks, logits_benchmarks, lookup_benchmarks, selection_benchmarks


def cases() -> dict[str, Curve]:
    parts = (cache_benchmarks, logits_benchmarks, selection_benchmarks, lookup_benchmarks)
    return {name: curve for part in parts for name, curve in part.curves().items()}
