"""Read a row's tests, in the forms that data sets have them, and refuse those that could not judge a program."""

import ast
import builtins
import json
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from megatron_grpo.errors import InputError
from megatron_grpo.rewards.code.inside.examiner import Test
from megatron_grpo.rewards.gold import has_value

TEST_COLUMNS = ("tests", "test_list", "test")  # the others are MBPP's and HumanEval's
_SETUP_COLUMNS = ("test_imports", "test_setup_code")
COLUMNS = (*TEST_COLUMNS, *_SETUP_COLUMNS, "entry_point", "inputs", "outputs")
NO_TESTS = "unit_tests needs the column `tests`, or `inputs` and `outputs`"

_Function = ast.FunctionDef | ast.AsyncFunctionDef
_PREPARING = _Function | ast.ClassDef | ast.Import | ast.ImportFrom | ast.Assign | ast.AnnAssign | ast.Pass
_MODULES = {*sys.stdlib_module_names, "np", "numpy", "pytest"}
_PYTEST_NAMES = {"pytest", "setup_function", "teardown_function", "setup_module", "teardown_module"}
_RUNNERS = ("unittest.main(", "pytest.main(")
_CHECKING_NAME = re.compile(r"(?i)assert|^fail|^(raises|warns|exit|quit)$")  # as of `self.assertEqual` or `sys.exit`


class Row(NamedTuple):
    tests: tuple[Test, ...]
    exchanges: list[tuple[str, str]]  # standard input, and the output that is right for it


def read_row(columns: Mapping[str, Any]) -> Row:
    name = next((name for name in TEST_COLUMNS if _sources(columns.get(name), name)), None)
    inputs, outputs = _cases(columns.get("inputs"), columns.get("outputs"))
    if len(inputs) != len(outputs):
        raise InputError(f"this row has {len(inputs)} `inputs` and {len(outputs)} `outputs`")
    if not name and not outputs:
        raise InputError(f"this row has no tests: {NO_TESTS}")
    tests: tuple[Test, ...] = ()
    if name:
        sources = tuple(source for key in (*_SETUP_COLUMNS, name) for source in _sources(columns.get(key), key))
        setups = len(sources) - len(_sources(columns[name], name))
        tests = _read_tests(
            sources, setups, str(columns["entry_point"]) if has_value(columns.get("entry_point")) else ""
        )
    return Row(tests, list(zip(inputs, outputs, strict=True)))


def _as_list(value: Any) -> list[Any]:
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, list | tuple) else [] if value is None or value != value else [value]


def _cases(inputs: Any, outputs: Any) -> tuple[list[str], list[str]]:
    """A cell may hold a list of texts. But the text `[1, 2]` is one case's input, not two cases."""
    listed = _from_cell(inputs), _from_cell(outputs)
    if all(isinstance(each, list) for each in listed) and set(map(type, listed[0])) == {str}:
        inputs, outputs = listed
    return _texts(inputs, "inputs"), _texts(outputs, "outputs")


def _texts(value: Any, column: str) -> list[str]:
    """Each case may be text, a number, or a list of its lines."""
    cases = [_as_list(case) for case in _as_list(value)]
    for line in (line for lines in cases for line in lines):
        if not isinstance(line, str | int | float):
            raise InputError(f"`{column}` should hold text, not {line!r:.60}")
    return ["\n".join(map(str, lines)).replace("\r\n", "\n") for lines in cases]


def _from_cell(value: Any) -> Any:
    """A list or a dict that was stored as text, as in a CSV cell. Any other value is returned as it is."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        for read in (json.loads, ast.literal_eval):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError):
                return read(value.strip())
    return value


def _sources(value: Any, column: str) -> list[str]:
    for source in (sources := list(filter(has_value, _as_list(_from_cell(value))))):
        if not isinstance(source, str):
            raise InputError(f"`{column}` should be code or a list of it, not {source!r:.60}")
    return sources


@lru_cache(maxsize=64)  # a group shares its row
def _read_tests(sources: tuple[str, ...], setups: int, entry_point: str) -> tuple[Test, ...]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes in the tests' strings
            trees = [_with_check_called(_parse(source), entry_point) for source in sources]
            codes = [compile(tree, "<tests>", "exec", dont_inherit=True, optimize=0) for tree in trees]
    except InputError:
        raise
    except (SyntaxError, ValueError) as error:
        raise InputError(
            f"this row's tests do not parse: {error}: {getattr(error, 'text', None) or ''!r:.80}"
        ) from None
    nodes = [node for tree in trees for node in ast.walk(tree)]
    used = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    bound = {name for node in nodes for name in _bound_by(node)}
    implied = defaultdict(list)
    for node in nodes:
        match node:
            case ast.Attribute(value=ast.Name(id=name), attr=attribute) if name in _MODULES and name not in bound:
                implied[name].append(attribute)
    own_builtins = _own_builtins(nodes, used - bound - implied.keys(), entry_point)
    tests = []
    for index, (tree, code) in enumerate(zip(trees, codes, strict=True)):
        cases = [node for node in _top_level(tree.body) if _is_case(node, used)]
        needs_pytest = bool(_PYTEST_NAMES & (used | bound)) or any(map(_needs_pytest, cases))
        needs_pytest |= "pytest" in (imports := list(_imports(tree)))
        is_setup = index < setups or not (cases or any(map(_acts, _top_level(tree.body))))
        imports += ["pytest"] * needs_pytest
        names = list(dict.fromkeys(name for case in cases for name in _bound_by(case)))
        tests.append(Test(code, names, is_setup, needs_pytest, imports, dict(implied), own_builtins))
    if all(test.is_setup for test in tests):
        advice = "give the function's name as `entry_point`" if "check" in bound else "name its functions test_*"
        raise InputError(f"this row's tests run nothing, so any program would pass: {advice}")
    unused = {name for name in bound - used if all(name not in test.cases for test in tests)}
    if not any(_can_fail(node, unused) for tree in trees for node in _top_level(tree.body)):
        raise InputError("this row's tests run no `assert`, so a wrong result would pass")
    return tuple(tests)


def _parse(source: str) -> ast.Module:
    """A test may be indented as a whole, as when it was cut out of a function."""
    lines = source.lstrip("\r\n")
    tree = ast.parse(f"if 1:\n{lines}" if lines[0] in " \t" else source, "tests")
    for node in _top_level(tree.body):
        if isinstance(node, ast.Expr) and isinstance(node.value, ast.Compare):
            raise InputError(f"the test {ast.unparse(node)!r:.80} lacks `assert`, so any program would pass")
    for inner in ast.walk(tree):
        if isinstance(inner, ast.Assert) and isinstance(inner.test, ast.Tuple):
            raise InputError(f"the test {ast.unparse(inner)!r:.80} asserts a tuple, so any program would pass")
    return tree


def _with_check_called(tree: ast.Module, entry_point: str) -> ast.Module:
    """HumanEval's tests only define `check(candidate)`."""
    defines = any(isinstance(node, ast.FunctionDef) and node.name == "check" for node in _top_level(tree.body))
    calls = any(isinstance(node, ast.Name) and node.id == "check" for node in ast.walk(tree))
    if entry_point and defines and not calls:
        tree.body += ast.parse(f"check({entry_point})", "entry_point").body
    return tree


def _top_level(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    for node in body:
        yield from _top_level(node.body + node.orelse) if isinstance(node, ast.If) else [node]


def _bound_by(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name) | ast.ExceptHandler(name=str(name)):
            return [name]
        case ast.FunctionDef(name=name) | ast.AsyncFunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.alias(name=name, asname=alias):
            return [alias or name.partition(".")[0]]
    return []


def _own_builtins(nodes: list[ast.AST], free: set[str], entry_point: str) -> list[str]:
    """A task may ask for a function named `sum`. That shows in `entry_point`, or in tests that use no other name."""
    imports_it = any(
        isinstance(node, ast.Import | ast.ImportFrom) and "solution" in ast.unparse(node) for node in nodes
    )
    asked = {entry_point} if entry_point or imports_it or free - vars(builtins).keys() else free
    return sorted(asked & vars(builtins).keys())


def _is_case(node: ast.stmt, used: set[str]) -> bool:
    if isinstance(node, _Function):  # one with arguments that the tests call is their helper
        return node.name.startswith("test") and not (node.args.args and node.name in used)
    if isinstance(node, ast.ClassDef):
        has_tests = any(isinstance(member, _Function) and member.name.startswith("test") for member in node.body)
        return _extends_a_test(node) or (has_tests and node.name.startswith("Test"))
    return False


def _extends_a_test(node: ast.ClassDef) -> bool:
    return any("Test" in ast.unparse(base) for base in node.bases)


def _needs_pytest(case: ast.stmt) -> bool:
    if isinstance(case, ast.ClassDef):
        return not any(ast.unparse(base).endswith("TestCase") for base in case.bases)
    return isinstance(case, _Function) and len(case.args.args) > len(case.args.defaults)


def _acts(node: ast.stmt) -> bool:
    if isinstance(node, ast.Expr):
        return not isinstance(node.value, ast.Constant) and not ast.unparse(node).startswith(_RUNNERS)
    return not isinstance(node, _PREPARING)


def _can_fail(statement: ast.stmt, unused: set[str]) -> bool:
    """Whether it checks anything. A function that is no test case, and that nothing calls, does not."""
    if isinstance(statement, _Function) and statement.name in unused and not statement.decorator_list:
        return False
    nodes = list(ast.walk(statement))
    names = (getattr(node, "attr", getattr(node, "id", "")) for node in nodes)
    return any(isinstance(node, ast.Assert | ast.Raise) for node in nodes) or any(map(_CHECKING_NAME.search, names))


def _imports(tree: ast.Module) -> Iterator[str]:
    for node in tree.body:
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module:
            yield node.module.partition(".")[0]
