"""The stock settings of torch's attention, which both frameworks call."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial

from torch.nn.attention import SDPBackend, sdpa_kernel

Backend = Callable[[], AbstractContextManager[object]]

# torch's own choice is not always the fastest.
BACKENDS: dict[str, Backend] = {
    "SDPA": nullcontext,
    "SDPA flash": partial(sdpa_kernel, SDPBackend.FLASH_ATTENTION),
    "SDPA cuDNN": partial(sdpa_kernel, SDPBackend.CUDNN_ATTENTION),
    "SDPA efficient": partial(sdpa_kernel, SDPBackend.EFFICIENT_ATTENTION),
}
