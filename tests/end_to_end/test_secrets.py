"""A secret reaches the user's code from the environment, and no file."""

import os
import shutil

from megatron_grpo.report import render_report
from tests.support.runs import train

SECRET = "q7Zp-81xKw03mv"
CODE = """
import os

class Search:
    def __init__(self, api_key):
        self._is_right = api_key == os.environ["SEARCH_KEY"]

    def reset(self, **row):
        return " Use " + os.environ["SEARCH_KEY"]

    def get_reward(self):
        return float(self._is_right)

def judged(completions, headers):
    return [2.0 * (headers["Authorization"] == "Bearer " + os.environ["SEARCH_KEY"])] * len(completions)

def refused(completions, prompts, api_key):
    if "row 1" in str(prompts[0]):
        raise ConnectionError(f"401 for /search?key={api_key}")
    return [0.0] * len(completions)
"""


def export_the_secret():
    os.environ["SEARCH_KEY"] = SECRET


def test_an_environment_and_a_reward_get_a_secret_that_no_file_or_report_holds(live, tmp_path):
    (code := tmp_path / "code.py").write_text(CODE)
    agent = {"environment": f"{code}:Search", "environment_kwargs": {"api_key": "${SEARCH_KEY}"}, "max_turns": 1}
    reward = {"function": f"{code}:judged", "kwargs": {"headers": {"Authorization": "Bearer ${SEARCH_KEY}"}}}
    failing = {"function": f"{code}:refused", "kwargs": {"api_key": "${SEARCH_KEY}"}, "weight": 0}
    sections = {"train": {"steps": 1}, "rollout": {"prompts_per_step": 10}}
    run = train(live(agent=agent, rewards=[reward, failing], **sections), export_the_secret)
    assert "401 for /search?key=${SEARCH_KEY}" in run.output
    assert SECRET not in run.output
    assert (run.column("reward/Search"), run.column("reward/judged")) == ([1], [2])
    assert not [path for path in run.folder.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()]

    earlier = shutil.copytree(run.folder, tmp_path / "earlier")  # a version that took them wrote them out
    (earlier / "config.yaml").write_text((run.folder / "config.yaml").read_text().replace("${SEARCH_KEY}", SECRET))
    assert "api_key" in (page := render_report([earlier]))
    assert SECRET not in page
