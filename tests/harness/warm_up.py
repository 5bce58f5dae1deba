"""Warm a layer up, then call it at every size: `python -m tests.harness.warm_up`. Prints what each step compiled."""

import json

import torch
import triton

from dropin.loading import load

from .stand_in import pretend

MOST_ROWS = 130


def main():
    nvfp4, compiled = load("nvfp4"), []
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu":
        pretend(nvfp4, "sm_90")
    layer = nvfp4.NVFP4Linear(1024, 256, bias=False, device=device)
    x = torch.ones(MOST_ROWS, 1024, dtype=torch.bfloat16, device=device)
    triton.knobs.runtime.jit_post_compile_hook = lambda *, fn, **_: compiled.append(fn.name)
    count = nvfp4.warm_up(lambda rows: layer(x[:rows]), MOST_ROWS)
    warming, compiled[:] = list(compiled), []
    for rows in range(1, MOST_ROWS + 1):
        layer(x[:rows])
    print(json.dumps({"count": count, "warming": warming, "later": compiled}))


if __name__ == "__main__":
    main()
