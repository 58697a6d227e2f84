"""Find a user's function from `file.py:name` or `module:name`, and the keywords that it takes."""

import filecmp
import importlib
import importlib.util
import inspect
import os
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

from megatron_grpo.errors import InputError
from megatron_grpo.usercode.code_files import imported_modules, is_library_file, module_files
from megatron_grpo.usercode.passed_objects import is_object, load_function_object

# A user's file is a submodule of this one, named by its path. So two files may share a stem, and the processes of
# a `spawn` pool, which are told only a function's module name, can import it too.
__path__: list[str] = []


class _UserFiles:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        package, _dot, module = name.rpartition(".")
        if package != __name__:
            return None
        return importlib.util.spec_from_file_location(name, os.fsdecode(bytes.fromhex(module.rpartition("_")[2])))


sys.meta_path.append(_UserFiles)


class Signature:
    def __init__(self, function: Callable[..., Any]) -> None:
        parameters = inspect.signature(function).parameters.values()
        self.takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        self.named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
        self.required = [name for name, parameter in self.named.items() if parameter.default is parameter.empty]
        self.is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def load_function(import_path: str) -> Callable[..., Any]:
    if is_object(import_path):
        return load_function_object(import_path)
    source, _, name = import_path.rpartition(":")
    if not source or not name:
        raise InputError(f"{import_path!r} is not of the form file.py:name or module:name")
    try:
        module = _load_file(Path(source)) if source.endswith(".py") else importlib.import_module(source)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"cannot import {source}: {type(error).__name__}: {error}") from error
    function = getattr(module, name, None)
    if not callable(function):
        defined = [
            key
            for key, value in vars(module).items()
            if callable(value) and getattr(value, "__module__", None) == module.__name__
        ]
        raise InputError(f"{source} has no function {name!r}; it defines: {', '.join(defined) or 'none'}")
    return function


def require_keywords(import_path: str, *keywords: str) -> None:
    """Refuse a function that cannot be called with just these."""
    function = load_function(import_path)
    try:
        inspect.signature(function).bind(**dict.fromkeys(keywords))
    except TypeError as error:
        raise InputError(f"{import_path} must take the keywords {', '.join(keywords)}: {error}") from None
    except ValueError:  # compiled code may have no signature
        pass


def _load_file(path: Path) -> ModuleType:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    path = path.resolve()
    name = f"{__name__}.{path.stem.replace('.', '_')}_{bytes(path).hex()}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # the file may import its neighbours
    _require_own_neighbours(path, [path.parent], set())
    known = list(sys.path)
    module = importlib.import_module(name)
    if added := [Path(folder) for folder in sys.path if folder not in known]:
        _require_own_neighbours(path, [path.parent, *added], set())
    return module


def _require_own_neighbours(file: Path, folders: list[Path], seen: set[str]) -> None:
    """Python has one module of each name, so a file would silently get another folder's `utils` for its own."""
    for name in _imported_names(file) - seen:
        seen.add(name)
        neighbours = [source for folder in folders if (source := _source_in(folder, name))]
        spec = importlib.util.find_spec(name) if neighbours else None
        if not spec or not spec.has_location or is_library_file(str(spec.origin)):
            continue  # a math.py beside the file does not hide the standard library's
        if not any(filecmp.cmp(source, str(spec.origin), shallow=False) for source in neighbours):
            raise InputError(
                f"{file} imports {name}, and would get {spec.origin} and not {neighbours[0]}; rename one of them"
            )
        _require_own_neighbours(Path(str(spec.origin)), folders, seen)


def _source_in(folder: Path, name: str) -> Path | None:
    """The file of a module in `folder`. None for a module of a package, which comes with its package."""
    stem = folder.joinpath(*name.split("."))
    if stem.parent != folder and (stem.parent / "__init__.py").exists():
        return None
    return next(module_files(folder, name.split(".")), None)


def _imported_names(file: Path) -> set[str]:
    """Each module that the file imports by its full name, and the packages that hold it."""
    paths = [name.rstrip(".").split(".") for level, name in imported_modules(file) if not level]
    return {".".join(parts[:count]) for parts in paths for count in range(1, len(parts) + 1)}
