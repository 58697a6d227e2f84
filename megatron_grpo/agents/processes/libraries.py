"""The libraries that the agents' host imports once, so that the processes it forks need not."""

import importlib
import os
import sys
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from megatron_grpo.errors import InputError
from megatron_grpo.usercode.code_files import is_library_file
from megatron_grpo.usercode.failures import FAILURES

# Slow to import, and with no state from their import that two processes must not share. Any other package may be
# someone's environment, with an open corpus or a shuffled list of tasks.
SHAREABLE = frozenset(
    (  # noqa: SIM905
        "numpy scipy pandas pyarrow sympy sklearn networkx matplotlib PIL nltk math_verify gymnasium "
        "torch transformers tokenizers tiktoken datasets huggingface_hub "
        "pydantic jsonschema jinja2 yaml rich requests httpx httpx2 aiohttp websockets fastapi mcp fastmcp "
        "openai anthropic litellm agents smolagents pydantic_ai openenv verifiers "
        "langchain langchain_core langchain_openai langchain_anthropic langgraph langsmith"
    ).split()
)
_FOR_ANY_CLIENT = ["encodings.idna", "anyio._backends._asyncio"]
_IMPORTED_AT_FIRST_USE = {  # by a module; they would take two thirds of a process's first call of the model
    "openai": ["openai.resources.chat.chat", "openai.resources.responses.responses", *_FOR_ANY_CLIENT],
    "anthropic": ["anthropic.resources.messages.messages", *_FOR_ANY_CLIENT],
    "httpx": ["httpcore"],
    "httpx2": ["httpcore2"],
}


class Import(NamedTuple):
    """A module, with what the user's code had set by the time that it imported the module's package."""

    name: str
    environment: dict[str, str]
    path: list[str]


class _ImportRecorder:
    """An import finder that finds nothing, and so is asked for every module."""

    def __init__(self) -> None:
        self.imports: list[Import] = []
        self._packages: dict[str, Import] = {}

    def find_spec(self, name: str, *_: object) -> None:
        if (package := name.partition(".")[0]) not in self._packages:
            self._packages[package] = Import(package, dict(os.environ), list(sys.path))
        self.imports.append(self._packages[package]._replace(name=name))


@contextmanager
def recording_imports(preload: Collection[str]) -> Iterator[list[Import]]:
    """Once the block has ended, the list has the imports that may be shared. Those of `preload` always are."""
    shared: list[Import] = []
    sys.meta_path.insert(0, recorder := _ImportRecorder())
    try:
        yield shared
        for name in preload:
            try:
                importlib.import_module(name)
            except Exception as error:
                raise InputError(f"agent.preload: cannot import {name}: {type(error).__name__}: {error}") from None
    finally:
        sys.meta_path.remove(recorder)
    for each in recorder.imports:
        if each.name in sys.modules and (each.name in preload or _is_shareable(each.name.partition(".")[0])):
            shared += [each._replace(name=name) for name in (each.name, *_IMPORTED_AT_FIRST_USE.get(each.name, ()))]


def import_all(imports: list[Import]) -> None:
    for name, environment, path in imports:
        if name not in sys.modules:
            with _as_the_user_had_it(environment, path), suppress(*FAILURES):  # each process then imports it itself
                importlib.import_module(name)


def _is_shareable(package: str) -> bool:
    """The user's own package may have one of these names."""
    file = getattr(sys.modules.get(package), "__file__", None)
    return (package in SHAREABLE or package in sys.stdlib_module_names) and (not file or is_library_file(file))


@contextmanager
def _as_the_user_had_it(environment: dict[str, str], path: list[str]) -> Iterator[None]:
    """Libraries read variables as they are imported. What a library sets itself stays."""
    replaced = {key: os.environ.get(key) for key, value in environment.items() if os.environ.get(key) != value}
    own_path, sys.path[:] = list(sys.path), path
    os.environ.update(environment)
    try:
        yield
    finally:
        sys.path[:] = own_path + [folder for folder in sys.path if folder not in path]
        for key, value in replaced.items():
            os.environ.pop(key, None)
            os.environ.update({} if value is None else {key: value})
