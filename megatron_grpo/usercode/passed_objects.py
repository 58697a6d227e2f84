"""Python objects that were passed to `train`. The config names each, and any process of the run can load a copy.

Data is named `<object data.train>`, and a function `<object rewards.0>:accuracy`.
"""

import functools
import os
import pickle
import sys
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from megatron_grpo.errors import InputError, writing

OBJECT_PREFIX = "<object "
OBJECTS_NOTICE = "config.yaml cannot rebuild this run's Python objects. To resume, repeat the call of train."
_FOLDER_VARIABLE = "MEGATRON_GRPO_OBJECTS"


class PassedObject(NamedTuple):
    pickled: bytes
    digest: str = ""  # of a function's code


def object_name(key: str) -> str:
    return f"{OBJECT_PREFIX}{key}>"


def is_object(name: str) -> bool:
    return name.startswith(OBJECT_PREFIX)


def import_path(function: Any) -> str | None:
    """`module:name`, if another process can import it by that."""
    module, name = sys.modules.get(getattr(function, "__module__", "")), getattr(function, "__qualname__", "")
    if module and getattr(module, name, None) is function and is_importable(module):
        return f"{module.__name__}:{name}"
    return None


def is_importable(module: ModuleType) -> bool:
    """Whether another process can import it. A script, a notebook or a module loaded from a path is not."""
    package = module.__name__.partition(".")[0]
    return package != "__main__" and any(finder.find_spec(package, None) for finder in sys.meta_path)


@contextmanager
def sharing(objects: Mapping[str, PassedObject]) -> Iterator[None]:
    """Within the block, this process and those that it starts can load each of `objects` by its key."""
    earlier = os.environ.get(_FOLDER_VARIABLE)
    with tempfile.TemporaryDirectory(prefix="megatron-grpo-objects-") as folder:  # only its owner can enter it
        with writing(Path(folder)):
            for key, passed in objects.items():
                _file(folder, key).write_bytes(passed.pickled)
                _file(folder, key).with_suffix(".digest").write_text(passed.digest)
        os.environ[_FOLDER_VARIABLE] = folder
        try:
            yield
        finally:
            _load_once.cache_clear()
            del os.environ[_FOLDER_VARIABLE]
            os.environ.update({_FOLDER_VARIABLE: earlier} if earlier else {})


def load_data_object(name: str) -> Any:
    return _load(find_object(name), name)


def load_function_object(name: str) -> Any:
    """Returns the same copy at each call, as an import would."""
    return _load_once(find_object(name), name)


def code_digest(name: str) -> str:
    return find_object(name).with_suffix(".digest").read_text()


def find_object(name: str) -> Path:
    key, folder = name.removeprefix(OBJECT_PREFIX).rpartition(">")[0], os.environ.get(_FOLDER_VARIABLE)
    if not folder or not _file(folder, key).is_file():
        raise InputError(
            f"{key} was a Python object, which a config file cannot hold. Repeat the call of megatron_grpo.train "
            f"that began the run, or set {key} to a file"
        )
    return _file(folder, key)


def _file(folder: str, key: str) -> Path:
    return Path(folder, key.encode().hex() + ".pickle")  # a key may hold a set's name, which is any text


def _load(path: Path, name: str) -> Any:
    try:
        with path.open("rb") as file:
            return pickle.load(file)
    except Exception as error:
        hint = "; move that into a module, and import it" if "'__main__'" in str(error) else ""
        raise InputError(f"cannot copy {name} into the run: {type(error).__name__}: {error}{hint}") from error


_load_once = functools.cache(_load)
