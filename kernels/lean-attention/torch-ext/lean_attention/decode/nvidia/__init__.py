"""What the two Gluon paths share: the streaming kernel, which needs only warp-level products, and the merges."""
