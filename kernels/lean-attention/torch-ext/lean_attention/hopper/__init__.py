"""The Gluon path for Hopper: Lean with keys and values streamed through registers."""

from .launch import can_attend, lean

__all__ = ["can_attend", "lean"]
