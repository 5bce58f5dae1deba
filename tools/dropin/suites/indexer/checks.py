"""The rows of `dropin check`."""

from ...problem import Case
from . import cache_benchmarks, logits_benchmarks, lookup_benchmarks, selection_benchmarks


def cases(on_gpu: bool) -> dict[str, Case]:
    parts = (cache_benchmarks, logits_benchmarks, selection_benchmarks, lookup_benchmarks)
    return {name: case for part in parts for name, case in part.checks(on_gpu).items()}
