"""The built-in `unit_tests`: run the program in a completion against its row's tests."""

import asyncio
import os
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import takewhile
from typing import Any

from megatron_grpo.config.sections.rewards import UnitTestsSettings
from megatron_grpo.errors import InputError
from megatron_grpo.rewards.code.blocks import last_code_block
from megatron_grpo.rewards.code.inside.examiner import Test
from megatron_grpo.rewards.code.inside.limits import Job
from megatron_grpo.rewards.code.rows import COLUMNS, NO_TESTS, TEST_COLUMNS, Row, read_row
from megatron_grpo.rewards.code.sandbox import Result, require_sandbox, run_program
from megatron_grpo.rewards.text import Completions, opens_thinking, text_of, without_thinking
from megatron_grpo.rewards.workers.calls import Requirement, RunContext
from megatron_grpo.usercode.failures import MisuseError

_MAX_TIMEOUTS = 3  # of one program; an endless loop must not cost the timeout for each of a hundred tests
_MAX_CONCURRENCY = 16


def unit_tests(completions: Completions, rendered_prompts: Sequence[str] | None = None, **columns: Any) -> list[float]:
    """1 if the last code block passes all of the row's `tests`, or gives all `outputs` for its `inputs`.

    It also takes the settings of the built-in as keywords, such as `partial=True` for the share that pass.
    """
    given = {name: value for name, value in columns.items() if not isinstance(value, list)}  # a list is a column
    settings = UnitTestsSettings(**{name: given[name] for name in UnitTestsSettings.model_fields if name in given})
    work = _read(completions, rendered_prompts, columns)
    with _threads(settings) as threads:
        return list(threads.map(lambda each: _score(settings, *each), work))


class UnitTests:
    """As a run's reward. Each program has its own time limit, so slow ones never cost their group its scores."""

    requirements = (Requirement(frozenset([*TEST_COLUMNS, "outputs"]), NO_TESTS),)
    columns = COLUMNS

    def __init__(self, settings: UnitTestsSettings, context: RunContext) -> None:
        require_sandbox()
        self._settings, self._threads = settings, _threads(settings)

    async def __call__(
        self, completions: Completions, rendered_prompts: Sequence[str] | None = None, **columns: Any
    ) -> list[float]:
        try:
            work = _read(completions, rendered_prompts, columns)
            scores = [self._threads.submit(_score, self._settings, *each) for each in work]
            return await asyncio.gather(*map(asyncio.wrap_future, scores))
        except InputError as error:
            raise MisuseError(str(error)) from None


def _threads(settings: UnitTestsSettings) -> ThreadPoolExecutor:
    """More programs than cores would spend their time limits waiting."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1
    share = max(1, cores // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))
    return ThreadPoolExecutor(settings.concurrency or min(share, _MAX_CONCURRENCY), "unit-tests")


def _read(
    completions: Completions, prompts: Sequence[str] | None, columns: Mapping[str, Any]
) -> list[tuple[str | None, Row]]:
    lists = {name.lower(): values for name, values in columns.items() if name.lower() in COLUMNS and values is not None}
    for name, values in lists.items():
        if isinstance(values, str) or len(values) != len(completions):
            raise InputError(f"`{name}` should be a list with an item for each of the {len(completions)} completions")
    return [
        (
            last_code_block(without_thinking(text_of(completion), bool(prompts and opens_thinking(prompts[index])))),
            read_row({name: values[index] for name, values in lists.items()}),
        )
        for index, completion in enumerate(completions)
    ]


def _score(settings: UnitTestsSettings, program: str | None, row: Row) -> float:
    if program is None:
        return 0.0
    shares = _Trial(program, settings).shares(row)
    passed = sum(shares if settings.partial else takewhile(lambda share: share == 1, shares))
    share = passed / (len(row.exchanges) + sum(not test.is_setup for test in row.tests))
    return share if settings.partial else float(share == 1)


class _Trial:
    """One program's runs."""

    def __init__(self, program: str, settings: UnitTestsSettings) -> None:
        self._program, self._timeouts = program, 0
        self._job = Job(settings.timeout, settings.memory_mib, stops_at_failure=not settings.partial)

    def shares(self, row: Row) -> Iterator[float]:
        """How much of each test passed, for as many tests as are run."""
        yield from self._of_tests(list(row.tests))
        for stdin, expected in row.exchanges:
            if self._timeouts < _MAX_TIMEOUTS:
                result = self._run(stdin if stdin.endswith("\n") else f"{stdin}\n", [])
                yield float(not result.failure and _lines(result.output) == _lines(expected))

    def _of_tests(self, tests: list[Test]) -> Iterator[float]:
        """They share one process of the program. If a test ends that, the rest get a new one."""
        while not all(test.is_setup for test in tests) and self._timeouts < _MAX_TIMEOUTS:
            verdicts = self._run("", tests).verdicts
            for test, share in zip(tests, (*verdicts, 0.0), strict=False):
                if isinstance(share, str):
                    raise InputError(share)
                if not test.is_setup or share < 1:
                    yield share
            tests = [test for test in tests[: len(verdicts)] if test.is_setup] + tests[len(verdicts) + 1 :]

    def _run(self, stdin: str, tests: list[Test]) -> Result:
        result = run_program(self._job, self._program, stdin, list(map(tuple, tests)))
        self._timeouts += (result.failure or "").startswith("timed out")
        return result


def _lines(output: str) -> list[str]:
    return [line.rstrip() for line in output.rstrip().split("\n")]
