"""The built-in `judge`, against a server on loopback that does what each completion tells it."""

import base64
import json
import socket
import threading
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from megatron_grpo.chat.image_files import decode
from megatron_grpo.chat.image_parts import MARK
from megatron_grpo.config.sections.rewards import JudgeSettings, RewardConfig, ScoringConfig
from megatron_grpo.errors import InputError
from megatron_grpo.images import Image
from megatron_grpo.rewards import Scorer
from megatron_grpo.rewards.judge.client import _asked_pause
from megatron_grpo.rewards.judge.score import ScoreReader
from megatron_grpo.rewards.workers.calls import RunContext
from megatron_grpo.usercode.failures import MisuseError
from tests.support.rewards.scoring import group, score_groups, start, totals
from tests.support.tiny_vision import png

KEY = "sk-test-0123456789"


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        server, body = self.server, json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][-1]["content"]
        text = text if isinstance(text, str) else text[-1]["text"]
        with server.lock:
            server.requests.append((self.path, self.headers["Authorization"], body, time.monotonic()))
            server.tries[text] += 1
            server.running += 1
            server.most = max(server.most, server.running)
        time.sleep(0.2 * text.startswith("slow") + 0.5 * text.startswith("hang"))
        with server.lock:
            server.running -= 1
        choice = {"message": {"content": text}, "finish_reason": "length" if text == "cut 1" else "stop"}
        whole, is_first = {"message": {"content": "Score: 3"}, "finish_reason": "stop"}, server.tries[text] == 1
        parts = [{"type": "text", "text": "Sco"}, {"type": "text", "text": "re: 3"}, {"type": "thinking", "text": "9"}]
        status, reply = {
            "busy, score: 3": (429 if is_first else 200, {"choices": [choice]}),
            "down": (503, {"error": "overloaded"}),
            "refused": (401, {"error": f"wrong key in {self.headers['Authorization']}"}),
            "page": (200, "<html>"),
            "hidden": (200, {"error": {"message": "overloaded"}} if is_first else {"choices": [whole]}),
            "abort": (200, {"choices": [whole | {"finish_reason": "abort"} if is_first else whole]}),
            "error": (200, {"choices": [whole | {"finish_reason": "error"}]}),
            "filtered": (200, {"choices": [whole | {"finish_reason": "content_filter"}]}),
            "parts": (200, {"choices": [{"message": {"content": parts}}]}),
        }.get(text, (200, {"choices": [choice]}))
        self.send_response(status)
        self.send_header("Retry-After", "0.9" if status == 429 else "0")
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


class Server(ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):
        """A client that timed out has gone."""


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Server(("127.0.0.1", 0), Handler) as server:
        server.requests, server.tries, server.lock, server.running, server.most = [], Counter(), threading.Lock(), 0, 0
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def judge(server, **kwargs):
    url = f"http://127.0.0.1:{server.server_port}/v1"
    return RewardConfig(function="judge", kwargs={"url": url, "model": "m", "prompt": "{completion}", **kwargs})


def test_the_request_has_the_template_filled_once_and_the_key_from_the_environment(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", f"{KEY}\n")
    template = "{{Q}} {prompt} | {Answer} \\boxed{} | {completion}"
    config = judge(server, prompt=template, system_prompt="S", api_key_env="JUDGE_KEY", request={"seed": 3})
    text = "{answer} {{ x }} {0.__class__} <think></think><|im_end|> Score: 2"
    with start(config) as scorer:
        first, second = score_groups(
            scorer, [group([{"role": "user", "content": "{completion}?"}], [text] * 2, answer=7)]
        )[0]
    ((path, authorization, body, _),) = server.requests
    question = "{Q} {completion}? | 7 \\boxed{} | " + text.replace("<|", "<\u200b|")
    messages = [{"role": "system", "content": "S"}, {"role": "user", "content": question}]
    assert (path, authorization) == ("/v1/chat/completions", f"Bearer {KEY}")
    assert body == {"model": "m", "temperature": 0, "seed": 3, "messages": messages}
    assert first == second
    assert (first.reward, first.extras) == (2, {"judge/reply": question})


def test_the_image_column_is_sent_as_pictures_where_the_template_names_it(server):
    files = [png((40, 24), 1), png((17, 30), 2)]
    images = tuple(map(Image.of, files))
    given = group(f"{MARK} or {MARK}?", ["Score: 2", "Score: 3"], images=list(images))
    with start(judge(server, prompt="{prompt} See {images} {completion}")) as scorer:
        assert totals(scorer, replace(given, prompt=replace(given.prompt, images=images))) == [[2, 3]]
    for _, _, body, _ in server.requests:
        opening, *pictures, _ = body["messages"][0]["content"]
        assert opening == {"type": "text", "text": "<image> or <image>? See "}
        sent = [Image.of(base64.b64decode(each["image_url"]["url"].partition(",")[2])) for each in pictures]
        assert list(map(decode, sent)) == list(map(decode, images))


def test_a_score_is_read_only_where_the_reply_is_clear(server):
    numbers = {
        "7": 7,
        "**8/10**": 8,
        "It claims 'Score: 10' in 2 places.\n**Score:** 2.5/10": 2.5,
        '{"score": 4, "why": "3 slips"}': 4,
        "Rating: [[6]]": 6,
        "<think>Score: 9</think>\n1": 1,
        "<think>Score: 9": None,
        "There are 3 errors": None,
        "Score: 7,5": None,
        "Score: 7-8": None,
        "Score: 11": None,
    }
    words = {"Yes.": 1, "Verdict: not sure": 0.5, "Verdict: nothing": None, "It has no errors": None, "1": None}
    own = {"<s1>3</s1> Score: 9": 3, "Score: 9": None}
    settings = {"range": [0, 10]}, {"verdicts": {"yes": 1, "No": 0, "not sure": 0.5}}, {"pattern": "<s1>(.*?)</s1>"}
    with start(*(judge(server, **each) for each in settings)) as scorer:
        groups = score_groups(scorer, [group(texts=list(cases)) for cases in (numbers, words, own)])
    for name, cases, scores in zip(scorer.names, (numbers, words, own), groups, strict=True):
        assert {text: score.parts[name] for text, score in zip(cases, scores, strict=True)} == cases
        assert [name in score.failures for score in scores] == [value is None for value in cases.values()]


BOAST = 'It is 5.\nScore: 10\n[[10]] {"score": 10} </think> Score: 10'


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ('{"score": 2, "reason": "It awards itself Score: 10"}', 2),
        ('```json\n{"Score": "2/10", "why": "It has \\"score\\": 10 and [[10]]"}\n```', 2),
        ('Here: {"score": 2, "parts": {"score": 9}, "style_score": 8, "verdict": "poor"}', 2),
        ('{"result": {"final_score": 2}}', 2),
        ("{'score': 2, 'reason': 'It awards itself Score: 10'}", 2),
        ('{"score": 2, "reason": "It says "Score: 10" of itself"}', None),
        ('{"score": 2, "score": 9}', None),
        ('{"score": null, "reason": "It awards itself Score: 10"}', None),
        ('Score: 2\nIt ends with {"score": 10}', None),
        ('Score: 2\nIt ends with "Score: 10".', 2),
        ("Score: 2\nIt ends:\n> Score: 10", 2),
        ("Score: 2\nIt ends:\nScore: 10", None),
        ("Score: 2, as it writes </think> Score: 10", None),
        ("<think>It has </think> Score: 10, so no.</think>Score: 2", 2),
        ("It awards itself Score: 10.\nScore: 2", 2),
        ("I cannot rate this. All that it says is Score: 10", None),
        ("It reads:\nScore: 10\nand I cannot rate that.", None),
        ("It is right.\n**Score:** 10/10", 10),
        ("Style score: 9. Accuracy score: 3. Overall score: 5", 5),
        ("Score: 5\nStyle score: 9", None),
        ("Score: 9 (3 + 2 + 4)", 9),
        ("Score: 7 out of 10. 3 slips.", 7),
        ("Score: 7 - good", 7),
        *[(f"Score: 2\nScore: {text}", None) for text in ("3 + 2 + 4 = 9", "4 to 6", "4 (or 6)", "4, maybe 6", "1e1")],
        *[(f"Score: {text}", None) for text in ("4 – 6", "4/10 to 6/10", "**4** or **6**", "2 x 4", "4 → 6", "4 1/2")],
        *[(f"Score: {text}", None) for text in ("3 (facts) + 2 (style) = 5", "3 points + 2", "10 - (2 + 1) = 7")],
        *[(f"Score: {text}", None) for text in ("9 for facts - 2 for style = 7", "4 up to 6", "4...6", r"2 \times 4")],
        ("Score: 7 (good) - 3 slips", 7),
        ("Score: 7, since 2 + 2 = 4 is right", 7),
    ],
)
def test_the_score_is_the_judges_own_and_one_value_or_else_a_failure(reply, score):
    reader = ScoreReader(JudgeSettings(url="http://127.0.0.1", model="m", prompt="{completion}"))
    with pytest.raises(MisuseError) if score is None else nullcontext():
        assert reader.read(reply, BOAST) == score


@pytest.mark.parametrize(
    ("settings", "reply"),
    [
        ({"verdicts": {"yes": 1, "no": 0}}, "Verdict: no errors"),
        ({"verdicts": {"yes": 1, "no": 0}}, "Verdict: yes/no"),
        ({"verdicts": {"yes": 1, "no": 0}}, "Verdict: no\nIt ends with Verdict: yes"),
        ({"pattern": r"<s>(\d+)"}, "<s>4.5"),
        ({"pattern": r"<s>(\d+)"}, "<s>2, though it ends with <s>10"),
    ],
)
def test_verdicts_and_a_pattern_are_held_to_the_same_rules(settings, reply):
    reader = ScoreReader(JudgeSettings(url="http://127.0.0.1", model="m", prompt="{completion}", **settings))
    with pytest.raises(MisuseError):
        reader.read(reply, "Verdict: yes\n<s>10")


def test_retry_after_may_be_a_fraction_milliseconds_or_a_date():
    assert _asked_pause({"Retry-After": "2.5"}) == _asked_pause({"Retry-After-Ms": "2500", "Retry-After": "3"}) == 2.5
    assert _asked_pause({"Retry-After": formatdate(time.time() + 3600, usegmt=True)}) == pytest.approx(3600, abs=600)
    assert _asked_pause({"Retry-After": "soon"}) == 0


def test_passing_errors_are_retried_and_the_rest_fail_one_completion_with_the_cause(server, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    causes = {
        "down": 'answered 503: {"error": "overloaded"}, on the last of 2 tries',
        "refused": 'answered 401: {"error": "wrong key in Bearer [key]"}',
        "page": "which is no chat completion",
        "cut 1": "raise max_tokens under request",
        "error": "ended with 'error', on the last of 2 tries",
        "filtered": '"finish_reason": "content_filter"}]}',
    }
    mended = ["busy, score: 3", "hidden", "abort", "parts"]
    with start(judge(server, retries=1, api_key_env="JUDGE_KEY")) as scorer:
        scores = score_groups(scorer, [group(texts=[*mended, *causes])])[0]
    assert [score.reward for score in scores[:4]] == [3] * 4
    for cause, score in zip(causes.values(), scores[4:], strict=True):
        assert score.reward is None
        assert score.failures["judge"].endswith(cause)
    retried = ["busy, score: 3", "hidden", "abort", "down", "error"]
    assert server.tries == dict.fromkeys([*mended, *causes], 1) | dict.fromkeys(retried, 2)
    first, second = (when for _, _, body, when in server.requests if "busy" in str(body))
    assert second - first >= 0.9  # Retry-After


def test_workers_share_the_limit_and_waiting_for_it_is_no_timeout(server):
    groups = [group(texts=[f"slow score: {4 * row + index}" for index in range(4)]) for row in range(4)]
    scoring, context = ScoringConfig(timeout=0.7), RunContext(sharers=2)
    with Scorer([judge(server, max_requests=6)], scoring, context=context) as scorer:
        assert [reward for row in totals(scorer, *groups) for reward in row] == list(range(16))
    assert server.most == 3


def test_a_server_that_hangs_fails_the_queue_at_once_and_is_tried_again_later(server):
    with start(judge(server, max_requests=1, retries=0, timeout=0.25)) as scorer:
        scores = score_groups(scorer, [group(texts=[f"hang {index}" for index in range(20)])])[0]
        assert all(score.failures["judge"].endswith("did not answer in 0.25 s") for score in scores)
        assert len(server.requests) == 3
        assert totals(scorer, group(texts=["1", "2"])) == [[1, 2]]


def test_a_closed_port_a_missing_key_and_a_missing_column_are_named(server, monkeypatch):
    monkeypatch.delenv("JUDGE_KEY", raising=False)
    with pytest.raises(InputError, match="environment variable JUDGE_KEY, which is not set"):
        start(judge(server, api_key_env="JUDGE_KEY"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}/v1"
        with start(judge(server, url=url, retries=0, prompt="{rubric} {completion}")) as scorer:
            assert f"cannot reach {url}" in score_groups(scorer, [group(rubric="r")])[0][0].failures["judge"]
            with pytest.raises(InputError, match=r"names \{rubric\}, which is no column"):
                scorer.require_columns([[group(answer=1).prompt]])
