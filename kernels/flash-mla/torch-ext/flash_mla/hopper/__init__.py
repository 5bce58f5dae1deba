"""The Gluon path for Hopper.

Most of it is one persistent kernel for prefill and decode, for which `pipeline` is the place to start.

`weights` and `scatter` serve sparse prefill's gradients, and `varlen` stands apart.
"""

from .launch import attend, attend_dense, can_attend
from .scatter import add_round
from .weights import fill_round

__all__ = ["add_round", "attend", "attend_dense", "can_attend", "fill_round"]
