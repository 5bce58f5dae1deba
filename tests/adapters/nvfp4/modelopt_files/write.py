"""Writes the mixtures of experts in this folder with ModelOpt, which is too heavy for CI. It needs no GPU.

pip install nvidia-modelopt==0.49.0 transformers
python -m tests.adapters.nvfp4.modelopt_files.write
"""

import shutil

import torch

from ..mixtures import KINDS, MODELOPT_FILES, mixture


def write(kind):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint

    model = mixture(kind)
    model.config.architectures = [type(model).__name__]
    mtq.quantize(model, mtq.NVFP4_DEFAULT_CFG, lambda model: model(torch.arange(model.config.vocab_size)[None]))
    shutil.rmtree(MODELOPT_FILES / kind, ignore_errors=True)
    export_hf_checkpoint(model, export_dir=MODELOPT_FILES / kind)


if __name__ == "__main__":
    for kind in KINDS:
        write(kind)
