"""The files that hold a user's function. They are found without importing them: that code runs only in workers."""

import ast
import importlib.util
import site
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from megatron_grpo.usercode.passed_objects import is_object

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages())


def source_file(function: str) -> Path | None:
    source = "" if is_object(function) else function.rpartition(":")[0]
    if source.endswith(".py"):
        return Path(source)
    package, *inner = source.split(".")
    spec = importlib.util.find_spec(package) if package else None
    if spec is None or not inner:
        return Path(spec.origin) if spec and spec.origin else None
    return next(
        (file for root in spec.submodule_search_locations or () for file in module_files(Path(root), inner)), None
    )


def with_imported_files(path: Path) -> list[Path]:
    """The file, and those beside it or in its package that it imports, directly or not."""
    if "site-packages" in path.parts:  # an installed library is not edited, and may be large
        return [path]
    top = next(folder for folder in path.resolve().parents if not (folder / "__init__.py").exists())
    files = [path.resolve()]
    for file in files:  # it grows
        for level, name in imported_modules(file):
            roots = file.parents[level - 1 : level] if level else (files[0].parent, top)
            found = dict.fromkeys(each for root in roots for each in module_files(root, name.split(".")))
            files += [each for each in found if each not in files]
    return files


def imported_modules(file: Path) -> Iterator[tuple[int, str]]:
    """The leading dots and the name of each module that the file may import, inside functions too."""
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except (SyntaxError, ValueError):  # a compiled module, or a mistake that importing it reports
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from ((0, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ((node.level, f"{node.module or ''}.{name}") for name in ("", *(a.name for a in node.names)))
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith(("import_module", "__import__")):
            names = [argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant)]
            yield from ((0, name) for name in names if isinstance(name, str) and name.isidentifier())


def module_files(root: Path, parts: list[str]) -> Iterator[Path]:
    place = root.joinpath(*parts)
    return filter(Path.is_file, (place / "__init__.py", place.with_name(f"{place.name}.py")))


def is_library_file(file: str) -> bool:
    return file.startswith(_LIBRARY_FOLDERS) or "site-packages" in Path(file).parts
