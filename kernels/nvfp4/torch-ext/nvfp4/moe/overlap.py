"""The launches of one call each start while the one before still runs, on the cards that can."""

import triton
import triton.language as tl


@triton.jit
def follow(OVERLAPS: tl.constexpr) -> None:
    """Wait until the launch before has finished, then let the next start. So that one may read what was read here."""
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
