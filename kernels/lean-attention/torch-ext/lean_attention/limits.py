"""What every operation takes."""

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
SINK_DTYPES = (*FLOATS, torch.float64)
MASK_DTYPES = (torch.bool, *FLOATS)
LARGEST_HEAD_SIZE = 1024
MOST_TOKENS = 2**31 - 1  # over all the requests of a call, since the schedule counts them in 32 bits
