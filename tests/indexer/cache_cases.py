# PLACEHOLDER
PARITY, GPU_PARITY, PROBED, UNPROBED, ACCEPTED, BATCHED, GROWING = {}, {}, {}, {}, {}, {}, {}
REPLAYED, TRACED, CONTIGUOUS_ONLY = [], [], []
SPILL_BUDGETS, STACK_BUDGETS, SWEPT_VARIANTS = {}, {}, {}


def compiled_calls(kernel, path):
    return []


def swept_calls(kernel):
    return []
