"""NVFP4 through `from_pretrained` and `save_pretrained`.

`schemes` tells which stored configs mean NVFP4, and `registration` leads those to `quantizer`. That gets its layers
from `stored` if the checkpoint holds them, and else from `rounding`. `assembly` puts them in the model, and `saving`
writes them. `experts` tells which experts can be in NVFP4, and `stored_experts` reads them.
"""

from ....requirements import require_framework

require_framework("transformers")
