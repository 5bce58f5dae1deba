"""What every operation takes."""

import torch

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
LARGEST_HEAD_SIZE = 1024
