"""Finding, in an installed framework's source, every call that it makes to some functions.

Most of those calls are in code that only a GPU and a large model reach, so the source is read and never run. A function
is followed through imports, re-exports, assignments (to attributes too), wrappers and `partial`, but not a return.
"""

import ast
import functools
import inspect
from collections import ChainMap, defaultdict
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path
from typing import NamedTuple

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Call(NamedTuple):
    # The module's path and the function's name, as given to `calls_to`.
    target: str
    where: str
    positional: int
    keywords: tuple[str, ...]
    # False if it may pass more than the source shows: through a star, or as a `partial`.
    complete: bool


def calls_to(package, targets):
    """The calls that `package` makes to `targets`, such as "flashinfer.mm_fp4", outside its own tests."""
    known = {target: target for target in targets}
    while True:
        names = {name.rpartition(".")[2] for name in known}
        modules = [_Module(*source, known) for source in _sources(package) if any(name in source[2] for name in names)]
        exports = {name: target for module in modules for name, target in module.exports()}
        if exports.keys() <= known.keys():
            return sorted({call for module in modules for call in module.calls})
        known = exports | known


def why_unbound(call, function):
    """Why `function` would not take the call, or None. A catch-all beside named parameters takes nothing."""
    signature = inspect.signature(function)
    parameters = signature.parameters.values()
    if any(parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
        signature = signature.replace(parameters=[one for one in parameters if one.kind != one.VAR_KEYWORD])
    bind = signature.bind if call.complete else signature.bind_partial
    try:
        bind(*[None] * call.positional, **dict.fromkeys(call.keywords))
    except TypeError as error:
        return f"{call.where}: {call.target}: {error}"
    return None


def unbound_calls(package, functions):
    """What is wrong with each call of `package` that one of `functions`, keyed by target, would not take."""
    return [why for call in calls_to(package, functions) if (why := why_unbound(call, functions[call.target]))]


def is_defined(target):
    """Whether the installed source has that module, and binds that name at its top level."""
    module, _, name = target.rpartition(".")
    sources = _sources(module.partition(".")[0])
    return any(name in _Module(*source, {}).scope for source in sources if source[0] == module)


@functools.cache
def _sources(package):
    """Each module's name, file and text. Searching the path itself passes over any stand-in for the package."""
    spec = PathFinder.find_spec(package)
    assert spec is not None, f"{package} is not installed"
    sources = []
    for root in map(Path, spec.submodule_search_locations):
        for file in sorted(root.rglob("*.py")):
            path = file.relative_to(root.parent)
            if not {"test", "tests"} & set(path.parts):
                name = ".".join(path.with_suffix("").parts).removesuffix(".__init__")
                sources.append((name, path, file.read_text(encoding="utf-8")))
    return sources


_parse = functools.cache(ast.parse)


@functools.cache
def _own_nodes(body):
    """What may bind, call or fill something below a node, in the source's order, but for the insides of functions."""
    nodes, pending = [], [body]
    while pending:
        node = pending.pop()
        if node is body or not isinstance(node, _FUNCTIONS):
            pending += reversed(list(ast.iter_child_nodes(node)))
        if node is not body and isinstance(node, (ast.stmt, ast.Lambda, ast.Call, ast.Subscript)):
            nodes.append(node)
    return nodes


class _Module:
    """One file. A name stands for everything that its scope ever binds to it, whichever branch is taken."""

    def __init__(self, name, path, text, known):
        self.name, self.path, self.known = name, path, known
        self.package = name if path.stem == "__init__" else name.rpartition(".")[0]
        self.attributes = defaultdict(set)
        # Twice, since a method may call an attribute that a later one sets.
        for _ in range(2):
            self.calls = []
            self.scope = self._read(_parse(text), ChainMap())

    def exports(self):
        for name, meanings in self.scope.items():
            for meaning in meanings & self.known.keys():
                yield f"{self.name}.{name}", self.known[meaning]

    def _read(self, body, outer):
        scope, nodes = outer.new_child(), _own_nodes(body)
        for node in nodes:
            for name, meanings in self._bindings(node, scope, is_top=isinstance(body, ast.Module)):
                (self.attributes if "." in name else scope.maps[0]).setdefault(name, set()).update(meanings)
        for node in nodes:
            if isinstance(node, _FUNCTIONS):
                self._read(node, scope)
            elif isinstance(node, ast.Call):
                self._record(node, scope, nodes)
        return scope

    def _bindings(self, node, scope, is_top):
        if isinstance(node, ast.Import):
            for alias in node.names:
                first = alias.name.partition(".")[0]
                yield alias.asname or first, {alias.name if alias.asname else first}
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), self.package)
            for alias in node.names:
                starred = [name.rpartition(".")[2] for name in self.known if name.rpartition(".")[0] == module]
                for name in starred if alias.name == "*" else [alias.name]:
                    yield alias.asname or name, {f"{module}.{name}"}
        elif isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            if is_top and node.col_offset == 0:
                yield node.name, {f"{self.name}.{node.name}"}
            elif is_top:
                yield node.name, set()
        elif isinstance(node, (ast.Assign, ast.AnnAssign)) and node.value is not None:
            for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                if isinstance(target, (ast.Name, ast.Attribute)):
                    yield ast.unparse(target), self._meanings(node.value, scope)

    def _meanings(self, node, scope):
        if isinstance(node, ast.Name):
            return set(scope.get(node.id, ()))
        if isinstance(node, ast.Attribute):
            owners = self._meanings(node.value, scope)
            return {f"{owner}.{node.attr}" for owner in owners} | self.attributes.get(ast.unparse(node), set())
        if isinstance(node, ast.IfExp):
            return self._meanings(node.body, scope) | self._meanings(node.orelse, scope)
        if isinstance(node, ast.Call) and node.args:
            return self._meanings(node.args[0], scope) & self.known.keys()
        return set()

    def _record(self, node, scope, neighbours):
        function, arguments, complete = node.func, node.args, True
        if arguments and "functools.partial" in self._meanings(function, scope):
            function, arguments, complete = arguments[0], arguments[1:], False
        for meaning in self._meanings(function, scope) & self.known.keys():
            plain = [argument for argument in arguments if not isinstance(argument, ast.Starred)]
            starred = [keyword.value for keyword in node.keywords if keyword.arg is None]
            keywords = [keyword.arg for keyword in node.keywords if keyword.arg]
            keywords += [key for value in starred for key in _keys(value, neighbours)]
            complete = complete and not starred and len(plain) == len(arguments)
            where = f"{self.path}:{node.lineno}"
            self.calls.append(Call(self.known[meaning], where, len(plain), tuple(keywords), complete))


def _keys(node, neighbours):
    """The keys that a dictionary may hold, as far as the function that passes it spells them."""
    if isinstance(node, ast.Dict):
        for key, value in zip(node.keys, node.values, strict=True):
            yield from _keys(value, ()) if key is None else _strings(key)
    elif isinstance(node, ast.IfExp):
        yield from (*_keys(node.body, neighbours), *_keys(node.orelse, neighbours))
    elif isinstance(node, ast.Call) and ast.unparse(node.func) == "dict":
        yield from (keyword.arg for keyword in node.keywords if keyword.arg)
    elif isinstance(node, ast.Name):
        for other in neighbours:
            if isinstance(other, ast.Subscript) and isinstance(other.ctx, ast.Store):
                yield from _strings(other.slice) if ast.unparse(other.value) == node.id else ()
            elif isinstance(other, ast.Call) and ast.unparse(other.func) == f"{node.id}.update":
                yield from (keyword.arg for keyword in other.keywords if keyword.arg)
                yield from (key for argument in other.args for key in _keys(argument, ()))
            elif isinstance(other, (ast.Assign, ast.AnnAssign)):
                targets = other.targets if isinstance(other, ast.Assign) else [other.target]
                yield from _keys(other.value, ()) if node.id in map(ast.unparse, targets) else ()


def _strings(node):
    return [node.value] if isinstance(node, ast.Constant) and isinstance(node.value, str) else []
