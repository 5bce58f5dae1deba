"""The convolution over dense batches [B, D, L], with Transformers' interface."""
