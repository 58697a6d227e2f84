"""Run tests that need pytest itself, for its fixtures, marks or plain classes."""

from pathlib import Path
from types import ModuleType
from typing import Any

import pytest

from .examiner import BrokenTestError

_OPTIONS = ("-c", "/dev/null", "--noconftest", "-p", "no:cacheprovider", "--assert=plain", "--capture=sys", "--tb=no")

_main = pytest.main
pytest.main = lambda *_, **__: 0  # a file of tests often ends by calling it


class _Plugin:
    """Gives pytest a module in memory, as the program could read a file, and keeps its verdicts."""

    def __init__(self, module: ModuleType, cases: list[str]) -> None:
        self._module, self._cases = module, cases
        self.passed: dict[str, bool] = {}
        self.missing_fixture: str | None = None

    def pytest_pycollect_makemodule(self, module_path: Path, parent: Any) -> pytest.Module:
        collector: pytest.Module = pytest.Module.from_parent(parent, path=module_path)
        collector.obj = self._module
        return collector

    def pytest_collection_modifyitems(self, items: list[pytest.Item]) -> None:
        items[:] = [item for item in items if item.nodeid.split("::")[1].partition("[")[0] in self._cases]

    def pytest_runtest_makereport(self, call: Any) -> None:
        if call.when == "setup" and call.excinfo and isinstance(call.excinfo.value, pytest.FixtureLookupError):
            self.missing_fixture = call.excinfo.value.argname

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.failed or (report.passed and report.when == "call"):
            self.passed[report.nodeid] = report.passed and self.passed.get(report.nodeid, True)


def run_cases(module: ModuleType, cases: list[str]) -> list[bool]:
    """Whether each test passed, without those that were skipped."""
    plugin = _Plugin(module, cases)
    module.__file__ = __file__  # pytest collects from a file, and any will do
    code = _main([*_OPTIONS, "--rootdir", str(Path(__file__).parent), __file__], [plugin])
    if plugin.missing_fixture:
        raise BrokenTestError(f"a test takes the argument {plugin.missing_fixture!r}, which is no fixture")
    return list(plugin.passed.values()) if code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED) else []
