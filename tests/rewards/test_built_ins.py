from itertools import islice

import pytest

from megatron_grpo import rewards
from megatron_grpo.data.readers import generated


def test_exact_match():
    scores = rewards.exact_match([" 007\n", "7", "42", "b", "x"], answer=["007", "007", 42, ["a", "b"], None])
    assert scores == [1, 0, 1, 1, None]


def test_regex_format():
    assert rewards.regex_format(["<a>1\n2</a>\n", "so <a>1</a>"], pattern="<a>.*</a>") == [1, 0]


def test_think_answer_format():
    scores = {
        "<think>a</think>\n<answer>b</answer>": 1,
        "a</think> <answer>b</answer>": 1,
        "a</think> so <answer>b</answer>": 0.6,
        "a</think><answer>b</answer><answer>c</answer>": 0.6,
        "<answer>b</answer>": 0.5,
        "a</think>": 0.1,
        "a": 0,
    }
    assert rewards.think_answer_format(list(scores)) == pytest.approx(list(scores.values()))


def test_addition_sentence_needs_the_exact_text_and_eos():
    texts = ["1 + 2 = 3", "1 + 2 = 3.", "1 + 2 = 3", "3", "1 + 2 = 3.."]
    reasons = ["stop", "stop", "length", "stop", "stop"]
    assert rewards.addition_sentence(texts, ["1 + 2 = 3"] * 5, reasons) == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("expression", "numbers", "target", "expected"),
    [
        ("8 / (3 - 8 / 3)", [3, 3, 8, 8], 24, 1),  # floats would miss it
        ("-2 +\n3 * 4", "[2, 3, 4]", "10", 1),
        ("2 * 3", [2, 3, 4], 6, 0),
        ("2 * 3 + 4 + 4", [2, 3, 4], 14, 0),
        ("2 ** 3 + 4", [2, 3, 4], 12, 0),
        ("7 // 2 + 4", [2, 7, 4], 7, 0),
        ("4 / (2 - 2)", [2, 2, 4], 0, 0),
        ("2(3 + 4)", [2, 3, 4], 14, 0),
        ("2 + 3 + 4 + ()", [2, 3, 4], 9, 0),
        ("abs(2 + 3 + 4)", [2, 3, 4], 9, 0),
        ("(" * 5000 + "2 + 3 + 4" + ")" * 5000, [2, 3, 4], 9, 0),
    ],
    ids=lambda value: str(value)[:20],
)
def test_countdown(expression, numbers, target, expected):
    assert rewards.countdown([f"<answer>{expression}</answer>"], [numbers], [target]) == [expected]


def test_countdown_pays_for_no_answer_inside_thinking():
    texts = ["<think><answer>2 + 3</answer>", "<think><answer>2 + 3</answer></think>", "</think><answer>2 + 3</answer>"]
    assert rewards.countdown(texts, [[2, 3]] * 3, [5] * 3) == [0, 0, 1]


def test_generated_puzzles_are_distinct_and_solvable():
    rows = list(islice(generated.countdown(), 500))
    columns = {key: [row[key] for row in rows] for key in rows[0]}
    assert rewards.countdown([f"<answer>{text}</answer>" for text in columns["solution"]], **columns) == [1] * 500
    assert {len(numbers) for numbers in columns["nums"]} == {3, 4}
    assert len(set(columns["prompt"])) == 500
