"""How a module's class uses Transformers' attention interface. No attribute says, so this reads its source."""

import ast
import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

_CACHE_PARAMETERS = {"cache", "past_key_values", "past_key_value", "layer_past"}
# These may be given the whole config, since they answer alike for its stock attention and for ours.
_HARMLESS_READERS = {"getattr", "hasattr", "is_flash_attention_requested"}
_IMPLEMENTATION = "self.config._attn_implementation"


@dataclass(frozen=True)
class Usage:
    takes_cache: bool
    interface: Any = None
    eager: Callable[..., Any] | None = None  # None unless the interface is used in the usual way
    keywords: frozenset[str] = frozenset()  # those that it passes by name
    keeps_output_attentions: bool = False  # takes it, and does not pass it
    tests_for_eager: bool = False
    reads_implementation: bool = False  # in any other way, or might, through the config that it hands out


@functools.cache
def usage_of(module_class: Any) -> Usage | None:
    """None for a class whose `forward` does not ask the interface for a function."""
    forward = inspect.unwrap(module_class.forward)
    if not inspect.isfunction(forward) or "get_interface" not in forward.__code__.co_names:
        return None
    parameters = inspect.signature(forward).parameters.keys()
    takes_cache = bool(parameters & _CACHE_PARAMETERS)
    try:
        nodes = [node for method in _methods(module_class) for node in ast.walk(_parse(method))]
    except (OSError, SyntaxError):
        return Usage(takes_cache)
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    lookups = [call for call in calls if ast.unparse(call.func).endswith(".get_interface")]
    uses = [call for call in calls if ast.unparse(call.func) == "attention_interface"]
    if len(lookups) != 1 or _arguments(lookups[0])[:1] != [_IMPLEMENTATION] or not uses:
        return Usage(takes_cache)
    if any(_arguments(call)[:1] != ["self"] or len(call.args) > 5 for call in uses):
        return Usage(takes_cache)

    keywords = frozenset(keyword.arg for call in uses for keyword in call.keywords if keyword.arg)
    reads = sum(isinstance(node, ast.Attribute) and node.attr == "_attn_implementation" for node in nodes)
    tests = sum(
        isinstance(node, ast.Compare) and ast.unparse(node) == f"{_IMPLEMENTATION} == 'eager'" for node in nodes
    )
    receivers = {ast.unparse(call.func) for call in calls if "self.config" in _arguments(call)}
    return Usage(
        takes_cache,
        interface=forward.__globals__.get(ast.unparse(lookups[0].func).removesuffix(".get_interface")),
        eager=forward.__globals__.get(_arguments(lookups[0])[-1]),
        keywords=keywords,
        keeps_output_attentions="output_attentions" in parameters - keywords,
        tests_for_eager=tests > 0,
        reads_implementation=reads > 1 + tests or bool(receivers - _HARMLESS_READERS),
    )


def _methods(module_class: type[Any]) -> Iterator[Callable[..., Any]]:
    """Those that a forward pass might call, but for torch's own."""
    for name, method in inspect.getmembers(module_class, inspect.isfunction):
        if name != "__init__" and not method.__module__.startswith("torch."):
            yield method


def _parse(function: Callable[..., Any]) -> ast.AST:
    return ast.parse(textwrap.dedent(inspect.getsource(function)))


def _arguments(call: ast.Call) -> list[str]:
    return [ast.unparse(value) for value in (*call.args, *(keyword.value for keyword in call.keywords))]
