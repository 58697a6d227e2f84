"""The process that runs a row's tests. The program cannot read it, patch it, or write its verdicts."""

import builtins
import importlib
import importlib.util
import json
import marshal
import os
import random
import sys
import unittest
from collections.abc import Callable
from types import CodeType, CoroutineType, GeneratorType, ModuleType
from typing import Any, NamedTuple

from .remote import Peer, run_coroutine


class Test(NamedTuple):
    """One item of a row's tests."""

    code: CodeType
    cases: list[str]  # the test functions and classes that it defines
    is_setup: bool  # it only prepares for the items after it
    needs_pytest: bool
    imports: list[str]  # the packages that it cannot run without
    implied_modules: dict[str, list[str]]  # for a name that it uses but never binds, as in `math.pi`: the attributes
    own_builtins: list[str]  # names of built-ins that it takes from the program


class BrokenTestError(Exception):
    """No program could pass."""


class _Names(dict[str, Any]):
    """The tests' built-ins. Only a name that is none comes from the program, which so cannot replace `sorted`."""

    def __init__(self, program: Peer) -> None:
        super().__init__(vars(builtins), exit=sys.exit, quit=sys.exit)
        self._program = program

    def __missing__(self, name: str) -> Any:
        return self._program.ask("get", name)


def examine(connection: int, output: int, tests_file: int, verdicts: int, stops_at_failure: bool) -> int:
    with open(tests_file, "rb") as file:
        tests = [Test(*fields) for fields in marshal.load(file)]
    program = Peer(connection, after_receiving=_relay_from(output), has_secrets=True)
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module)["__builtins__"] = names = _Names(program)
    sys.modules["solution"] = _solution_module(program)
    unittest.main = lambda *_, **__: None  # type: ignore[assignment]
    random.seed(0)  # all completions face the same cases
    try:
        for name in {name for test in tests for name in test.imports} - sys.modules.keys():
            if not importlib.util.find_spec(name):
                raise BrokenTestError(f"the tests need the module {name!r}, which is not installed")
        for test in tests:
            share = _share_passed(test, module, names, program)
            if program.is_lost:  # whatever the test caught
                return 1
            os.write(verdicts, b"%r\n" % share)
            if share < 1 and stops_at_failure:
                break
    except BrokenTestError as error:
        os.write(verdicts, json.dumps(str(error)).encode() + b"\n")
    return 0


def _relay_from(output: int) -> Callable[[], None]:
    """Print here what the program has printed, for a test that captures stdout."""
    done = 0

    def relay() -> None:
        nonlocal done
        size = os.fstat(output).st_size
        if size > done and sys.stdout is not sys.__stdout__:
            sys.stdout.write(os.pread(output, size - done, done).decode(errors="replace"))
        done = size

    return relay


def _solution_module(program: Peer) -> ModuleType:
    def look_up(name: str) -> Any:
        if name.startswith("__") or not program.ask("has", name):
            raise AttributeError(name)
        return program.ask("get", name)

    module = ModuleType("solution")
    vars(module).update(__all__=[], __getattr__=look_up)  # `import *` needs to bring nothing: see `_Names`
    return module


def _share_passed(test: Test, module: ModuleType, names: _Names, program: Peer) -> float:
    try:
        program.ask("has", "")  # its import has ended well
        names.update({name: program.ask("get", name) for name in test.own_builtins if program.ask("has", name)})
        for name, attributes in test.implied_modules.items():
            implied = importlib.import_module("numpy" if name == "np" else name)
            if all(hasattr(implied, attribute) for attribute in attributes):
                names[name] = implied
        run_cases = _run_cases
        if test.needs_pytest:
            from .pytest_cases import run_cases
        try:
            exec(test.code, vars(module))
        except SystemExit as stop:  # the test's own: a program's ends the program
            if stop.code:
                raise
        passed = run_cases(module, test.cases) if test.cases else [True]
    except BrokenTestError:
        raise
    except BaseException:
        return 0.0
    return sum(passed) / max(len(passed), 1)


def _run_cases(module: ModuleType, cases: list[str]) -> list[bool]:
    """Whether each test function and method passed, without those that were skipped."""
    passed = []
    for case in map(vars(module).get, cases):
        if isinstance(case, type):
            tests = list(unittest.defaultTestLoader.loadTestsFromTestCase(case))
        else:
            tests = [unittest.FunctionTestCase(lambda case=case: _call(case))]  # type: ignore[misc]
        unittest.TestSuite(tests).run(result := unittest.TestResult())
        failures = [each for each, _ in result.failures + result.errors] + result.unexpectedSuccesses
        failed = {id(getattr(each, "test_case", each)) for each in failures}  # a subtest fails its method
        skipped = {id(each) for each, _ in result.skipped} - failed
        has_set_up = failed <= set(map(id, tests)) and result.testsRun > 0
        passed += [has_set_up and id(each) not in failed for each in tests if id(each) not in skipped]
    return passed


def _call(function: Any) -> None:
    """The body of an async function or of a generator would otherwise never run."""
    if isinstance(result := function(), CoroutineType):
        run_coroutine(result)
    elif isinstance(result, GeneratorType):
        list(result)
