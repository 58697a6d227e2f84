from html.parser import HTMLParser

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from megatron_grpo.cli.main import main
from megatron_grpo.errors import InputError
from megatron_grpo.report import charts, render_report
from megatron_grpo.report.conversation import sampled_tokens
from megatron_grpo.report.findings import findings
from megatron_grpo.report.runs import ReportedRun
from tests.support.logs import HOSTILE, write_run


@pytest.fixture
def run(tmp_path):
    return write_run(tmp_path / "first")


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.tags, self.curves = "", [], {}
        self.feed(html)

    def handle_starttag(self, tag, attrs):
        attributes = dict(attrs)
        self.tags.append((tag, attributes))
        if tag == "svg":
            self._lines = self.curves.setdefault(attributes["aria-label"].removesuffix(" by step"), [])
        if tag == "polyline":
            self._lines.append([tuple(map(float, point.split(","))) for point in attributes["points"].split()])

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_model_text_stays_text(run, capsys):
    assert main(["report", str(run)]) == 0
    assert capsys.readouterr().out.strip() == str(run / "report.html")
    page = Page((run / "report.html").read_text(encoding="utf-8"))
    assert HOSTILE[:-1] in page.text
    assert not {tag for tag, _ in page.tags} & {"script", "img", "link", "iframe"}
    assert all("src" not in attrs and attrs.get("href", "#")[0] == "#" for _, attrs in page.tags)


def test_curves_summary_and_samples(run):
    page = Page(render_report([run]))
    assert set(page.curves) == {"reward", "reward/right", "pass@1", "time/step", "own_metric"}
    heights = [y for _, y in page.curves["reward"][0]]
    assert heights == sorted(set(heights), reverse=True)  # it rises
    assert len(heights) == 30
    for text in ("0.25 → 0.75", "0:01:00", "+0.707", "masked", "right failed: KeyError: <b>", "ids [5, 2]"):
        assert text in page.text


def test_samples_name_their_row_and_gold_answer_and_the_first_evaluation_meets_the_last(run):
    training, evaluation = Page(render_report([run])).text.split("Samples")[-1].split("Evaluation: held_out")
    assert "Row train.jsonl:7Gold answer <b>42</b>" in training
    assert evaluation.count("Row test.jsonl:3Gold answer 0") == 2
    assert [f"said at {step}." in evaluation for step in (0, 1, 30)] == [True, False, True]
    assert "masked" not in evaluation


@pytest.mark.parametrize(
    ("steps", "earlier", "later", "expected"),
    [
        (8, {"truncated": 1.0, "zero_advantage_groups": 1.0}, {"truncated": 0.0, "zero_advantage_groups": 0.5}, None),
        (8, {"truncated": 0.0}, {"truncated": 0.5}, "In steps 5 to 8, 50% of completions"),
        (20, {"teacher_kl": 1.0}, {"zero_advantage_groups": 1.0}, "In steps 11 to 20, 100% of groups"),
        (20, {}, {"teacher_kl": 1.0, "zero_advantage_groups": 1.0}, None),
        (20, {"entropy": 2.0}, {"entropy": None}, None),
        (20, {"entropy": 2.0}, {"entropy": 0.1}, "from 2.00 in steps 1 to 10 to 0.10 in steps 11 to 20"),
        (20, {"staleness": 1}, {"logprob_gap": 0.5, "staleness": 0}, "differed by 0.50"),
        (20, {"logprob_gap": 0.5, "clip_fraction": 1.0}, {"logprob_gap": 0.5, "staleness": 1}, None),
    ],
)
def test_a_warning_about_recent_steps_uses_only_those(steps, earlier, later, expected):
    metrics = [{"step": step} | (later if step > steps / 2 else earlier) for step in range(1, steps + 1)]
    found = list(findings(ReportedRun("run", {}, metrics, {}, {}, {})))
    assert [expected in text for text in found] == [True] if expected else not found


def test_runs_are_overlaid_with_the_settings_that_differ(tmp_path):
    runs = [write_run(tmp_path / "a/run"), write_run(tmp_path / "b/run", steps=5000, lr="0.5")]
    page = Page(render_report(runs))
    short, long = page.curves["reward"]
    assert (len(short), len(long) <= 150) == (30, True)
    differing = page.text.split("Settings that differ")[1].split("Reward")[0]
    assert differing.split() == ["a/runb/run", "optimizer.lr1.0e-060.5"]


def test_findings_say_why_a_run_does_not_learn(run, tmp_path):
    stuck = write_run(tmp_path / "stuck", zero_advantage_groups=1.0, truncated=0.5, reward_failures=2)
    text = Page(render_report([stuck])).text
    for finding in ("100% of groups had equal rewards", "50% of completions were cut off", "in 30 of 30 steps"):
        assert finding in text
    assert ("p", {"class": "finding"}) not in Page(render_report([run])).tags


def test_a_resumed_run_that_is_still_writing(run):
    with (run / "metrics.jsonl").open("a") as file:
        file.write('{"step": 30, "reward": 0.125}\n{"step": 31, "rew')
    page = Page(render_report([run]))
    assert "0.0333 → 0.125" in page.text
    assert len(page.curves["reward"][0]) == 30


@pytest.mark.parametrize(("encoding", "newline", "step"), [("utf-8", "\r", "2"), ("utf-16", "\r\n", "2.0")])
def test_metrics_that_were_saved_again_read_the_same(run, encoding, newline, step):
    path = run / "metrics.jsonl"
    expected = render_report([run])
    path.write_text(path.read_text().replace('"step": 2,', f'"step": {step},'), encoding, newline=newline)
    assert render_report([run]) == expected


@pytest.mark.parametrize(("spans", "count"), [([[0, 1], [2, 3]], 2), (None, 3), ("a user's own field", 3)])
def test_a_null_logprob_is_context_only_in_an_agents_row(spans, count):
    assert sampled_tokens([{"completion_ids": [4, 5, 6], "logprobs": [-1, None, -1], "sampled_spans": spans}]) == count


def test_what_is_not_a_run(run, tmp_path):
    with pytest.raises(InputError, match=f"has no metrics.jsonl; did you mean {run}"):
        render_report([tmp_path])
    with pytest.raises(InputError, match="not a folder"):
        render_report([tmp_path / "nothing"])
    for line, message in {"oops": "not a JSON object", '{"step": "2"}': "step must be a whole number, not '2'"}.items():
        (run / "metrics.jsonl").write_text('{"step": 1}\n' + line)
        with pytest.raises(InputError, match=f"metrics.jsonl:2: {message}"):
            render_report([run])


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.floats(-1e299, 1e299), min_size=1, max_size=5))
def test_any_values_fit_the_frame(values):
    chart = charts.build_chart("k", "k", [list(enumerate(values))], ["run"], range(len(values)))
    assert 2 <= len(chart.y_ticks) <= 8
    assert all(charts.TOP <= y <= charts.BOTTOM for _, y in chart.lines[0].points)
