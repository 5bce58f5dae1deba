"""SGLang's own wheel, and the libraries that it calls, on the CPU."""

import torch

# SGLang imports torchvision, whose binary is built for a CUDA torch. It loads without that once these are declared.
for _name in "nms", "qnms":
    torch.library.define(f"torchvision::{_name}", "(Tensor dets, Tensor scores, float iou_threshold) -> Tensor")
