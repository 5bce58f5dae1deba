"""Reading the linear layers and experts of NVFP4 checkpoints. This needs no GPU.

`sources` and `files` find a layer's tensors. `dialects` tells by their names who wrote them, `declarations` what the
configs and markers say, and `arrangement` how the bytes lie. `layer` checks all that, and `assembly` converts it.
For a mixture, `experts` and `stacked_experts` find and check the tensors, and `expert` converts them.
`state` and `pickles` are for what a module itself was saved as, and `export` writes one for other readers.
"""

from .arrangement import in_linear_order
from .assembly import Weights, assemble
from .dialects import LARGEST_VALUE
from .expert import Expert, Projection, Stack
from .expert_checks import checked_shard, place_in_stack
from .experts import PROJECTIONS, find_experts
from .export import export_experts, export_layer, nearest_storable
from .layer import read_layers
from .pickles import accept_other_builds
from .sources import Checkpoint
from .state import check_experts_state, check_state, is_saving_pretrained, is_weight_marker, weight_marker
from .values import check_bias, check_block_scales, check_positive, unsound_experts

__all__ = [
    "LARGEST_VALUE",
    "PROJECTIONS",
    "Checkpoint",
    "Expert",
    "Projection",
    "Stack",
    "Weights",
    "accept_other_builds",
    "assemble",
    "check_bias",
    "check_block_scales",
    "check_experts_state",
    "check_positive",
    "check_state",
    "checked_shard",
    "export_experts",
    "export_layer",
    "find_experts",
    "in_linear_order",
    "is_saving_pretrained",
    "is_weight_marker",
    "nearest_storable",
    "place_in_stack",
    "read_layers",
    "unsound_experts",
    "weight_marker",
]
