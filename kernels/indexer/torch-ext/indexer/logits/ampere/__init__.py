"""The logits in Gluon, for the cards that have no FP8 products."""
