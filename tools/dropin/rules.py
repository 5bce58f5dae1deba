"""The Hub's rules for a kernel's Python sources."""

import ast
import sys
from collections.abc import Iterator
from pathlib import Path

from .project import Kernel

_ALWAYS_IMPORTABLE = {"kernels", "torch", "triton", *sys.stdlib_module_names}
_TAKE_AN_OP_NAME = {
    f"torch.library.{function}"
    for function in (
        "custom_op",
        "triton_op",
        "define",
        "impl",
        "register_fake",
        "register_autograd",
        "register_kernel",
    )
}


def violations(kernel: Kernel) -> Iterator[str]:
    """One line for each broken rule, starting with the file."""
    package = kernel.package
    if not (package / "__init__.py").is_file():
        yield f"{package / '__init__.py'}: missing"
    if (package / "_ops.py").exists():
        yield f"{package / '_ops.py'}: the build generates this file"
    for path in [package, *kernel.package_entries()]:
        if path.is_symlink():
            yield f"{path}: a symbolic link does not survive a build"
        elif path.suffix == ".py" and path.is_file():
            yield from (f"{path}:{line}: {fault}" for line, fault in _module_faults(kernel, path))


def _module_faults(kernel: Kernel, path: Path) -> Iterator[tuple[int, str]]:
    try:
        tree = ast.parse(path.read_bytes(), feature_version=(3, 9))
    except SyntaxError as error:
        yield error.lineno or 1, f"must parse as Python 3.9: {error.msg}"
        return
    except ValueError as error:  # null bytes, as in UTF-16, before Python 3.11.4
        yield 1, f"must parse as Python 3.9: {error}"
        return
    yield from _import_faults(kernel, tree, depth=len(path.relative_to(kernel.package).parts))
    yield from _op_name_faults(tree)


def _import_faults(kernel: Kernel, tree: ast.Module, depth: int) -> Iterator[tuple[int, str]]:
    listed = (name for backend in kernel.general["backends"] for name in kernel.depends("python", backend))
    importable = _ALWAYS_IMPORTABLE.union(listed)
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            modules = [node.module] if node.module and node.level == 0 else []
            if node.level > depth:
                yield node.lineno, "a relative import leaves the kernel"
        else:
            continue
        for top_level in (module.partition(".")[0] for module in modules):
            if top_level == kernel.package.name:
                yield node.lineno, f"absolute import of {top_level} itself; use a relative import"
            elif top_level not in importable:
                yield node.lineno, f"imports {top_level}, which python-depends does not list"


def _op_name_faults(tree: ast.Module) -> Iterator[tuple[int, str]]:
    """Two versions of a kernel can share a process only if their ops live in generated namespaces."""
    origins: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            origins |= {alias.asname: alias.name for alias in node.names if alias.asname}
        elif isinstance(node, ast.ImportFrom):
            origins |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        head, dot, rest = ast.unparse(call.func).partition(".")
        function = origins.get(head, head) + dot + rest
        first = call.args[0] if call.args else None
        is_prefixed = isinstance(first, ast.Call) and ast.unparse(first.func) == "add_op_namespace_prefix"
        if function in _TAKE_AN_OP_NAME and not is_prefixed:
            yield call.lineno, f"the first argument of {function} must be add_op_namespace_prefix(...)"
        elif function == "torch.library.Library" and isinstance(first, ast.Constant):
            yield call.lineno, f"fixed op namespace {first.value!r}; name ops with add_op_namespace_prefix(...)"
