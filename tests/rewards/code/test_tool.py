import json

import pytest

from megatron_grpo.errors import InputError
from megatron_grpo.rewards import run_python
from tests.support.agents.stage import call, staged

AGENT = {"tools": ["megatron_grpo.rewards:run_python"]}
REWARDS = [{"function": "unit_tests"}]
ROWS = [{"prompt": "Multiply.", "tests": "assert product == 42"}]


def test_it_shows_output_errors_and_how_the_program_ended():
    assert run_python("```python\nprint(6 * 7)\n```") == "42\n"
    shown = run_python("print('a' * 9000)\n1 / 0")
    assert "characters left out" in shown
    assert len(shown) < 4100
    assert 'Traceback (most recent call last):\n  File "solution.py", line 2, in <module>\n    1 / 0\n' in shown
    assert shown.endswith("ZeroDivisionError: division by zero\n[exit code 1]")


def test_an_agent_gets_the_programs_output(tmp_path):
    with staged(tmp_path, AGENT, ROWS, rewards=REWARDS) as stage:
        attempt, _ = stage.play(call("run_python", json.dumps({"code": "print(6 * 7)"})), "Done.")
    assert [message["content"] for message in attempt.messages if message["role"] == "tool"] == ["42\n"]


@pytest.mark.sweep
def test_without_bubblewrap_an_agent_with_the_tool_does_not_start(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with (
        pytest.raises(InputError, match=r"agent.tools.0: .*apt install bubblewrap"),
        staged(tmp_path, AGENT, ROWS, rewards=REWARDS),
    ):
        pass
