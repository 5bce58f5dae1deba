"""Reading linear layers of NVFP4 checkpoints. This needs no GPU.

`sources` and `files` find a layer's tensors. `dialects` tells by their names who wrote them, `declarations` what the
configs and markers say, and `arrangement` how the bytes lie. `layer` checks all that, and `assembly` converts it.
`state` and `pickles` are for what an `NVFP4Linear` itself was saved as, and `export` writes one for other readers.
"""

from .arrangement import in_linear_order
from .assembly import Weights, assemble
from .dialects import LARGEST_VALUE
from .export import export_layer, nearest_storable
from .layer import read_layers
from .pickles import accept_other_builds
from .sources import Checkpoint
from .state import check_state, is_saving_pretrained, is_weight_marker, weight_marker
from .values import check_bias, check_positive

__all__ = [
    "LARGEST_VALUE",
    "Checkpoint",
    "Weights",
    "accept_other_builds",
    "assemble",
    "check_bias",
    "check_positive",
    "check_state",
    "export_layer",
    "in_linear_order",
    "is_saving_pretrained",
    "is_weight_marker",
    "nearest_storable",
    "read_layers",
    "weight_marker",
]
