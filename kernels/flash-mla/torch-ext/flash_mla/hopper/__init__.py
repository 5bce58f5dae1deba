"""The Gluon path for Hopper: one persistent kernel for prefill and decode. `pipeline` is the place to start."""

from .launch import attend, can_attend

__all__ = ["attend", "can_attend"]
