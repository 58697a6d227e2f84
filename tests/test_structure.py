"""The rules of docs/development.md that the import linter cannot check."""

import re

from tests.support import ROOT

PACKAGE, TESTS = ROOT / "megatron_grpo", ROOT / "tests"


def mentioning(pattern, *folders):
    return [path for folder in folders for path in folder.rglob("*.py") if re.search(pattern, path.read_text())]


def test_each_folder_of_tests_mirrors_one_of_the_package():
    folders = {path.parent.relative_to(TESTS) for path in TESTS.rglob("test_*.py")}
    assert [each for each in folders if each.parts[:1] != ("end_to_end",) and not (PACKAGE / each).is_dir()] == []


def test_only_support_is_imported_from_the_tests():
    assert mentioning(r"(from|import) tests\.(?!support\b)", TESTS, ROOT / "benchmarks") == []


def test_nothing_that_trains_or_samples_knows_of_teachers():
    assert mentioning("(?i)teacher", PACKAGE / "credit")
    below = ("learner", "batching", "algorithm", "backend", "kernels", "engines", "models", "sync")
    assert mentioning("(?i)teacher", *(PACKAGE / name for name in below)) == []
