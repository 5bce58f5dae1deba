"""The record of what `dropin.patch` did to a model, from which it is reported and undone."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any


@dataclass
class Changes:
    """It is kept on the model, so it must copy with it: an undo is a `partial` or a bound method, never a closure."""

    replaced: list[tuple[str, str]] = field(default_factory=list)
    left: list[tuple[str, str]] = field(default_factory=list)
    undos: list[Callable[[], object]] = field(default_factory=list)
    # What an adapter hands on when the model is patched again, such as weights that it added, by the module they serve.
    kept: dict[Any, Any] = field(default_factory=dict)

    def set(self, owner: object, name: str, value: Any) -> None:
        """Set an attribute of an instance: its own, a submodule, parameter, buffer or property, or over its class's."""
        stores = [vars(owner), *(vars(owner).get(store, ()) for store in ("_modules", "_parameters", "_buffers"))]
        is_own = any(name in store for store in stores) or isinstance(getattr(type(owner), name, None), property)
        undo = partial(setattr, owner, name, getattr(owner, name)) if is_own else partial(_remove, owner, name)
        setattr(owner, name, value)
        self.undos.append(undo)

    def replace(self, module_name: str, how: str) -> None:
        self.replaced.append((module_name, how))

    def leave(self, module_name: str, reason: str) -> None:
        self.left.append((module_name, reason))

    def undo(self) -> None:
        while self.undos:
            self.undos.pop()()


def _remove(owner: object, name: str) -> None:
    with suppress(AttributeError):  # `kernelize`, for one, may have removed it since
        delattr(owner, name)


def summarise(entries: list[tuple[str, str]]) -> Iterator[str]:
    """One line for all the layers whose names differ only in their numbers."""
    groups = Counter((re.sub(r"(?<![^.])\d+(?![^.])", "*", name), text) for name, text in entries)
    for (name, text), count in groups.items():
        yield f"{name or 'the model'}{f' ({count})' if count > 1 else ''}: {text}"
