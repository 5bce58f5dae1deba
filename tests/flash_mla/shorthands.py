"""What several tables of cases share."""

from functools import partial

import torch

from dropin.suites.flash_mla.cases import Decode, Prefill

BF16, FP16 = torch.bfloat16, torch.float16
WIDE = (192, 128)
plain = partial(Decode, cache_dtype=BF16)
trained = partial(Prefill, differentiated=("q", "kv", "attn_sink"))
