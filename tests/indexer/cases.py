"""The indexer's cases for the shared tests, gathered from each operation's own."""

from . import cache_cases, logits_cases, lookup_cases, selection_cases

_PARTS = (cache_cases, logits_cases, selection_cases, lookup_cases)


def _merged(table):
    return {name: entry for part in _PARTS for name, entry in getattr(part, table, {}).items()}


def _joined(names):
    return [name for part in _PARTS for name in getattr(part, names, ())]


PARITY, GPU_PARITY, PROBED, UNPROBED = map(_merged, ("PARITY", "GPU_PARITY", "PROBED", "UNPROBED"))
ACCEPTED, BATCHED, GROWING = map(_merged, ("ACCEPTED", "BATCHED", "GROWING"))
SPILL_BUDGETS, STACK_BUDGETS, SWEPT_VARIANTS = map(_merged, ("SPILL_BUDGETS", "STACK_BUDGETS", "SWEPT_VARIANTS"))
REPLAYED, TRACED, CONTIGUOUS_ONLY = map(_joined, ("REPLAYED", "TRACED", "CONTIGUOUS_ONLY"))


def compiled_calls(kernel, path):
    return [problem for part in _PARTS for problem in part.compiled_calls(kernel, path)]


def swept_calls(kernel):
    return [problem for part in _PARTS for problem in part.swept_calls(kernel)]


def check_binary(binary):
    for part in _PARTS:
        if hasattr(part, "check_binary"):
            part.check_binary(binary)
