"""Writing files and folders so that a reader, a kill or a full disk never meets half of one."""

import ctypes
import fcntl
import os
import shutil
import sys
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A folder's files, by their paths within it.
Files = dict[str, bytes]

_STAGING = ".dropin-staging"
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


def require_writable(option: str, path: Path) -> None:
    """For a command to stop before its work, and not after."""
    if path.is_dir():
        sys.exit(f"{option} must name a file, but {path} is a folder")
    if not path.parent.is_dir():
        sys.exit(f"{option} {path}: there is no folder {path.parent}")
    if not os.access(path if _is_indirect(path) else path.parent, os.W_OK):
        sys.exit(f"{option} {path}: no permission to write there")


def write_whole(path: Path, content: bytes, staging: Path | None = None) -> None:
    """The file is first written in the folder `staging`, which is by default its own."""
    with _blaming(path):
        if _is_indirect(path):
            path.write_bytes(content)
            return
        temporary = (staging or path.parent) / f".{uuid.uuid4().hex}"
        try:
            temporary.write_bytes(content)
            temporary.replace(path)
        finally:
            temporary.unlink(missing_ok=True)


def write_folder(folder: Path, files: Files) -> None:
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def replace_folders(parent: Path, folders: dict[str, Files]) -> None:
    """Make each named folder hold just its files. None is touched until all are written, nor if it is right already."""
    with _blaming(parent), _locked(parent):
        # The name is fixed, so that what a killed process left is cleared by the next.
        staging = parent / _STAGING
        shutil.rmtree(staging, ignore_errors=True)
        changed = [name for name, files in folders.items() if any(differences(parent / name, files))]
        try:
            for name in changed:
                write_folder(staging / name, folders[name])
            for name in changed:
                _move_over(staging / name, parent / name)
        finally:
            shutil.rmtree(staging, ignore_errors=True)


def differences(folder: Path, files: Files) -> tuple[list[Path], list[str]]:
    """What is in the folder and should not be, apart from bytecode; and which files are missing or differ."""
    subfolders = {parent for path in files for parent in Path(path).parents}
    strays = []
    for entry in folder.rglob("*"):
        path = entry.relative_to(folder)
        belongs = path in subfolders if entry.is_dir() else path.as_posix() in files
        if "__pycache__" not in path.parts and (entry.is_symlink() or not belongs):
            strays.append(entry)
    intact = {path for path in files if (folder / path).is_file() and folder / path not in strays}
    return strays, [path for path in files if path not in intact or (folder / path).read_bytes() != files[path]]


def _is_indirect(path: Path) -> bool:
    """A rename would replace a link, a pipe or a device such as /dev/stdout, and not write to it."""
    return path.exists() and (path.is_symlink() or not path.is_file())


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """A full disk names no file, and other errors would name a temporary one."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locking the folder itself leaves no lock file."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _move_over(new: Path, old: Path) -> None:
    """The old folder ends up beside or in place of `new`."""
    if not os.path.lexists(old):
        new.rename(old)
    elif not _exchange(new, old):
        aside = new.with_name(f"{new.name}.old")
        try:
            old.rename(aside)
            new.rename(old)
        finally:
            if not os.path.lexists(old):
                aside.rename(old)


def _exchange(first: Path, second: Path) -> bool:
    """Swap two paths in one step. False where the system cannot, as on NFS."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None)
    return rename is not None and rename(_AT_FDCWD, bytes(first), _AT_FDCWD, bytes(second), _RENAME_EXCHANGE) == 0
