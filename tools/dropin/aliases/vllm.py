"""vLLM's modules."""

from .alias import Alias

ALIASES: dict[str, Alias] = {}
