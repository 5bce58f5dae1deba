"""The experts as a function, for callers that hold the tensors themselves."""

from torch import Tensor

from .op import EXPERTS, Experts


def experts_fp4(
    x: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    up_codes: Tensor,
    up_scales: Tensor,
    up_alpha: Tensor,
    down_codes: Tensor,
    down_scales: Tensor,
    down_alpha: Tensor,
    activation: str = "silu",
    limit: float | None = None,
    first_expert: int = 0,
    total_experts: int | None = None,
) -> Tensor:
    """`out[t] = sum(topk_weights[t, j] * down(act(gate(x[t])) * up(x[t])))`, each by expert `topk_ids[t, j]`.

    Args:
        x: bfloat16 or float16 [T, H].
        topk_ids, topk_weights: [T, k]. An id of no expert here contributes nothing.
        up_codes: [E, 2 I, H / 2], whose rows are the gate's and up's in turn; or with no gate [E, I, H / 2].
        up_scales: those of each expert in the 128x4 layout, stacked.
        up_alpha: float32 [E, 2], the gate's and then up's; or [E, 1].
        down_codes, down_scales, down_alpha: likewise [E, H, I / 2], its scales, and [E, 1].
        activation: "silu", "gelu_tanh" or "relu2". With no gate it applies to up.
        limit: first caps the gate from above, and up on both sides.
        first_expert: the id of the first of these experts.
        total_experts: how many the ids range over, if these are a shard. It only guides the choice of tiles.
    """
    weights = up_codes, up_scales, up_alpha, down_codes, down_scales, down_alpha
    return EXPERTS(Experts(x, topk_ids, topk_weights, *weights, activation, limit, first_expert, total_experts, False))
