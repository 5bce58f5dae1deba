"""Layers that read one input, such as attention's q, k and v, as one product.

The layers keep their names and their state, but `joining` makes their tensors views of joined ones. In a `round`, the
first layer multiplies for all, and the others take their parts if they get the same input. Whenever anything is not as
it was at the joining, each multiplies for itself.
"""

from ..checkpoints import accept_other_builds
from .joining import SharedInput, share_input
from .round import Joined, Round, SharingLinear

__all__ = ["share_input"]

accept_other_builds(Joined, Round, SharedInput, SharingLinear)
