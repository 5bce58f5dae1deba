"""The record of what `dropin.patch` did to a model, from which it is reported and undone."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any


@dataclass
class Changes:
    """It is kept on the model, so it must copy with it: an undo is a `partial` or a bound method, never a closure."""

    replaced: list[tuple[str, str]] = field(default_factory=list)
    left: list[tuple[str, str]] = field(default_factory=list)
    undos: list[Callable[[], object]] = field(default_factory=list)

    def set(self, owner: object, name: str, value: Any) -> None:
        """Set an attribute of an instance, which may shadow its class's or be one of its submodules."""
        is_own = name in vars(owner) or name in vars(owner).get("_modules", ())
        self.undos.append(
            partial(setattr, owner, name, getattr(owner, name)) if is_own else partial(delattr, owner, name)
        )
        setattr(owner, name, value)

    def replace(self, module_name: str, how: str) -> None:
        self.replaced.append((module_name, how))

    def leave(self, module_name: str, reason: str) -> None:
        self.left.append((module_name, reason))

    def undo(self) -> None:
        while self.undos:
            self.undos.pop()()


def summarise(entries: list[tuple[str, str]]) -> Iterator[str]:
    """One line for all the layers whose names differ only in their numbers."""
    groups = Counter((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text) for name, text in entries)
    for (name, text), count in groups.items():
        yield f"{name or 'the model'}{f' ({count})' if count > 1 else ''}: {text}"
