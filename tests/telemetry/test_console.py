import io
import logging
import sys
import unicodedata

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megatron_grpo.records import DataRow, Episode, Row, Score
from megatron_grpo.telemetry.console import log_to_stderr
from megatron_grpo.telemetry.progress import Progress, describe_sample

METRICS = {"reward": 0.75, "reward/right": 0.25, "reward/format": None, "completion_length": 1234.4, "truncated": 0.125}


@pytest.mark.parametrize("is_terminal", [False, True])
def test_each_step_shows_rewards_length_truncation_and_time_left(monkeypatch, is_terminal):
    monkeypatch.setattr(sys, "stderr", console := io.StringIO())
    console.isatty = lambda: is_terminal
    progress = Progress(done=10, steps=132)
    progress.step(METRICS | {"step": 11, "time/step": 40.0, "reward": 0.25}, ["right"])
    progress.step(METRICS | {"step": 12, "time/step": 20.0, "unscored": 1000}, ["right", "format"])
    progress.close()
    assert "step 11/132: reward 0.25, length" in console.getvalue()
    assert (
        "step 12/132: reward 0.75 (right 0.25, format none), length 1234, truncated 12%, unscored 1000, 20.0 s, "
        "1:00:00 left\n"
    ) in console.getvalue()
    assert ("| 12/132 [" in console.getvalue()) == is_terminal


@settings(max_examples=20)
@given(st.text(), st.sampled_from([1, 5000]))
@example("\x1b[2J\x9b0m\rstep 9/9\x08\u202e\u2028\ud83d\x07", 1)
@example("\n", 5000)
def test_a_sample_stays_short_plain_text_behind_a_margin(text, repeats):
    text *= repeats // max(len(text), 1) + 1
    ids = np.ones(1, np.int32)
    episode = Episode((Row(ids, ids, ids, prompt_text=text, text=text),), Score(1.0), None, DataRow(text, text))
    heading, *lines = describe_sample(3, episode).split("\n")
    characters = "".join([heading, *lines]).replace("\t", "")
    assert not set(map(unicodedata.category, characters)) & {"Cc", "Cf", "Cs", "Zl", "Zp"}
    assert all(line.startswith(("  > ", "  | ")) for line in lines)
    assert len(characters) < 2400
    assert len(lines) <= 32


def test_a_message_that_quotes_a_model_is_plain_text_too(capsys):
    log_to_stderr()
    logging.getLogger("megatron_grpo.rollout").warning("reward failed: %s", "\x1b]0;title\x07 naïve 数")
    assert capsys.readouterr().err == "reward failed: \\x1b]0;title\\x07 naïve 数\n"
