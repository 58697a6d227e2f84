from concurrent.futures import ThreadPoolExecutor

import pytest

from megatron_grpo import rewards

SOLUTION = "She sold 48/2 = <<48/2=24>>24 in May.\n#### 72"


@pytest.mark.parametrize(
    ("gold", "completion", "expected"),
    [
        (SOLUTION, "72", 1),
        (SOLUTION, "24", 0),
        (SOLUTION, SOLUTION, 1),
        (SOLUTION, r"So \boxed{72}. Check: 48 + 24, over 2 months.", 1),
        (SOLUTION, "The answer is 72.", 1),
        (SOLUTION, "#### 72 clips", 1),
        (SOLUTION, "#### 72\n\nQuestion 5: what next?", 1),
        (SOLUTION, "#### Step 1\nAdd them up to get 72.", 1),
        (SOLUTION, r"\boxed{72 \text{ clips}}", 1),
        (SOLUTION, "<think>5?</think> <answer>72</answer>", 1),
        (SOLUTION, "It is 72.\n#### 71", 0),
        (SOLUTION, r"\boxed{72} or rather \boxed{71}", 0),
        (SOLUTION, r"\boxed{71} or rather \boxed{72}", 1),
        (SOLUTION, r"\boxed{71, 72}", 0),
        (SOLUTION, r"so \boxed{72", 0),
        (SOLUTION, "-72", 0),
        (SOLUTION, "", 0),
        (SOLUTION, "I do not know.", 0),
        (42, "42.0", 1),
        (0, "0", 1),
        (1e-7, "0.0000001", 1),
        ("007", "7", 1),
        ("#### 1,000", r"\boxed{\$1{,}000.00}", 1),
        ("1,000", "1", 0),
        ("1000", "She has $1,000 left.", 1),
        ("10000", r"\boxed{10\,000 \text{ km}}", 1),
        (r"10\,000", "10", 0),
        ("1234567", "1 234 567", 1),
        ("57", "18 19 20", 0),
        ("22", r"\boxed{x = 17\quad 5}", 0),
        ("10000", r"The distance is $10\,000$ metres.", 1),
        ("5", "2(3)", 0),
        ("6", "(2)(3)", 1),
        ("1", r"2\left(\frac{1}{2}\right)", 1),
        ("6", r"\left(2\right) \left(3\right)", 1),
        ("20", r"2\binom{5}{2}", 1),
        ("1", r"(2)\frac{1}{2}", 1),
        ("85", "(17)5", 1),
        ("22", "17{5}", 0),
        ("22", "17[5]", 0),
        ("2", r"\sqrt[3]{8}", 1),
        ("1.5", "1 1/2", 1),
        ("1.5", r"1\frac{1}{2}", 1),
        ("0.5", r"\frac 1 2", 1),
        ("3", r"\log_2 8", 1),
        ("3", r"\log_{2}(8)", 1),
        ("-3", "#### -3", 1),
        ("1/2", "0.5", 1),
        (r"\frac{1}{2}", "1/2", 1),
        (r"\frac{1}{2}", "2", 0),
        (r"Hence $\boxed{\dfrac{\sqrt{2}}{2}}$.", r"\boxed{\frac{1}{\sqrt{2}}}", 1),
        (r"2\sqrt{3}", "2", 0),
        (r"2\pi", r"$2 \pi$", 1),
        ("x^2+2x+1", r"\boxed{(x+1)^2}", 1),
        ("(1, 2)", r"\boxed{(2, 1)}", 0),
        (r"\{1, 2\}", r"\boxed{\{2, 1\}}", 1),
        (r"\text{Evelyn}", r"\boxed{evelyn}", 1),
        ("listen", r"\boxed{silent}", 0),
        ("no", r"\boxed{on}", 0),
        ("B", r"\boxed{B}", 1),
        ("7", r"\boxed{5} or \boxed{7}", 0),
        ("7", r"It is $\boxed{5}$, or maybe $\boxed{7}$.", 0),
        ("7", "\\[\\boxed{5}\\]\n\\[\\boxed{7}\\]", 0),
        ("7", r"\boxed{5 but maybe 7}", 0),
        ("7", r"Tom has \boxed{3} and Ann has \boxed{4}, so together they have \boxed{7}", 1),
        ("7", r"\boxed{3} + \boxed{4} = \boxed{7}", 1),
        ("7", r"\boxed{\boxed{7}}", 1),
        ("7", r"\boxed{In 2 days she earns 3 + 4 = 7 dollars}", 1),
        ("0.5", r"\boxed{\frac12} or \boxed{0.5}", 1),
        ("2, 7", r"$\boxed{2}$ and $\boxed{7}$", 1),
        ("2, 7", r"The least is $\boxed{2}$, and the greatest is $\boxed{7}$.", 1),
        ("2, 7", r"\boxed{2} is wrong, so \boxed{7}", 0),
        (r"So $x = \boxed{2}$ or $x = \boxed{7}$.", r"\boxed{7}", 0),
        (r"So $x = \boxed 2$.", r"\boxed{2}", 1),
        ("25", "\\boxed{25}\n######", 1),
        ("25", "\\boxed{25}\nAnswer: the square of 5", 1),
        ("25", "\\boxed{25}\nAnswer: 24", 0),
        ("25", "\\boxed{5} rows.\nFinal Answer: The final answer is $25$. I hope it is correct.", 1),
        ("25", "Answer: 24\nNo: \\boxed{25}", 1),
        ("25", "Answer: 25\nCheck: 5 * 5 - 1 = 24", 1),
        ("25", "Answer:\nThere are 5 rows.\nSo there are 25.", 1),
        ("25", "Answer: She earns 25 dollars in 2 days.", 1),
        ("25", "10 / 2 = 5\n5 * 5 = 25", 1),
        ("3", "Answer: The value of x is 3\\sqrt{7}.", 0),
        ("3\\sqrt{7}", "Answer: The value of x is 3\\sqrt{7}.", 1),
        ("7", r"<think>maybe \boxed{7}, but", 0),
        ("7", r"<think>\boxed{7}</think>", 0),
        ("7", "[THINK]Answer: 7", 0),
        ("7", r"<think><answer>5</answer></think> \boxed{7}", 1),
        ("5", r"<think><answer>5</answer></think> \boxed{7}", 0),
        ("5", r"<answer>5</answer> No: \boxed{7}", 0),
        ("7", r"<seed:think>\boxed{7}", 0),
        ("7", r"◁think▷\boxed{5}◁/think▷ Answer: 7", 1),
        ("7", r"<|begin_of_thought|>\boxed{7}", 0),
        ("7", "\\boxed{7}\nTo check the answer: 14 / 2", 1),
        ("7", r"\boxed{\text{Answer: } 7}", 1),
        ("7", r"\boxed{m = 3}, \boxed{n = 4}, \boxed{m + n = 7}", 1),
        ("7", r"\boxed{2x = 14} \Rightarrow \boxed{7}", 1),
        ("2, 7", "Answer:\n- 2\n- 7", 1),
        ("90", "Answer: She runs 3 * 30 = 90 miles in 30 days.", 1),
        ("30", "Answer: She runs 3 * 30 = 90 miles in 30 days.", 0),
        ("C", r"\boxed{\textbf{(C) } 12}", 1),
        ("12", r"\boxed{\textbf{(C) } 12}", 1),
        ("12", "\\boxed{12}\nAnswer: C", 1),
        ("B", r"\boxed{\textbf{(C) } 12}", 0),
        (["3", "4"], "4", 1),
        (None, "1", None),
        (" ", "", None),
    ],
)
def test_math_answer(gold, completion, expected):
    scores = rewards.math_answer(prompts=["p"], completions=[completion], completion_ids=[[1]], answer=[gold])
    assert scores == [expected]


# A gold answer, right spellings of it, and wrong answers.
SPELLINGS = [
    (r"3\sqrt{7}", [r"\sqrt{63}", "3√7", "3*sqrt(7)", r"3\sqrt{7} cm", r"3\sqrt{7} (about 7.94)"], ["3", "7", "7.94"]),
    ("3", ["3 apples", "x = 3", "3 km/h", r"3\text{ m/s}^2", "3m", r"\mathbf{3}"], [r"3\sqrt{7}", "3t", "3!", "not 3"]),
    ("7", ["7, because 3 + 4 = 7"], ["1 or 2 or 7", "7 (or 8)", "7 or more", r"7 \text{ or maybe } 8 \text{ figs}"]),
    ("48 and 84", ["48, 84", "x = 84 or x = 48"], ["84", "48, 85"]),
    ("2abc", ["2cab", "2 abc"], ["2xyz", "2 xyz", "2"]),
    ("2ab", ["2 a b"], ["2", "2bc"]),
    (r"\frac{xyz}{2}", [r"\dfrac{xyz}{2}", "xyz/2"], [r"\frac{abc}{2}"]),
    ("2e-8", [r"2 \times 10^{-8}", "2×10⁻⁸", r"\frac{1}{5 \cdot 10^7}"], [r"9 \times 10^{-8}", "1/10^8", "0"]),
    (r"\frac{1}{2^{60}}", ["2^{-60}", "1/2^60"], [r"\frac{1}{2^{61}}", "0.0"]),
    (r"1 - \frac{1}{2^{100}}", [r"\frac{2^{100}-1}{2^{100}}"], [r"1 - \frac{1}{2^{99}}"]),
    ("(10^{-20}, 1)", ["(1e-20, 1)"], ["(10^{-21}, 1)"]),
    (r"\frac{1}{3}", ["0.333333", r"0.\overline{3}", "1/3 or 2/6", "⅓"], ["0.33"]),
    (r"\left( 3, \frac{\pi}{2} \right)", ["(3, π/2)", "(3, pi/2)"], [r"(\pi/2, 3)", "3"]),
    (r"(-\infty, 2) \cup (3, \infty)", ["(-inf, 2) U (3, inf)"], [r"(-\infty, 2] \cup (3, \infty)"]),
    ("(3,4]", ["3 < x <= 4"], ["[3,4]", "4"]),
    (r"\begin{pmatrix} 1/2 \\ 2 \end{pmatrix}", [r"\begin{bmatrix} 0.5 \\ 2 \end{bmatrix}"], ["2"]),
    (r"864 \mbox{ inches}^2", ["864", "864 square inches", "864 in²"], ["2"]),
    (r"4:30 \text{ p.m.}", ["4:30 PM"], [r"4:30 \text{ a.m.}"]),
    ("4", ["The least value of f(x) is 4, attained at x = 2", r"\color{red}{4}"], ["greater than 4", "powers of 4"]),
    ("25", ["25 GB", r"25\,\mathrm{m/s^2}", "$25 a day", "25-year-old"], ["25 and a half", "25 squared"]),
    (r"\text{June } 20", ["June 20"], ["July 20", "20"]),
    ("52_8", ["52_{8}"], ["52_9"]),
    (r"\frac{1}{2}at^2", [r"\frac{at^2}{2}"], [r"\frac{1}{2}"]),
    ("1:2:3", ["1 : 2 : 3"], ["1:3:2"]),
    (r"(-\infty, 1) \cup (3, \infty)", ["x < 1 or x > 3"], ["x < 1 or x >= 3"]),
    (r"\text{(C)}", ["C", r"\textbf{(C)}"], ["B", "A or C"]),
    ("28.8", ["28.8 s⁻¹", "28.8 cm³/mol", r"28.8 \AA", "28.8%"], ["28.9 s^{-1}", "28.9%"]),
    (r"62.5\%", ["62.5", "0.625", "5/8"], ["6.25"]),
    (r"5 \text{ cm}", ["5 cm"], ["5 m", r"5\,\mathrm{km}"]),
    (r"5 \text{ cm}^2", ["5 cm²"], ["5 cm^3"]),
    (r"\frac{1}{4}\%", ["0.25%"], ["25%"]),
    ("3g + 2m", ["2m + 3g"], ["2g + 3m"]),
    ("2000000", ["2 million"], ["2 billion", "2"]),
    (str(10**40), [], [str(10**40 + 1)]),
    ("2516_8", ["2516₈", "(2516)_8"], ["2516₉"]),
    (r"\frac{3}{2} \mathrm{ft} ; 4 \mathrm{ft}", ["1.5 ft; 4 ft"], ["4"]),
    (r"\max at x=2, min at x=4", ["max at x = 2, min at x = 4"], ["4", "max at x = 3, min at x = 4"]),
    ("f(2) < f(1) < f(4)", ["f(4) > f(1) > f(2)"], ["f(1) < f(2) < f(4)", "f(4) ≥ f(1) > f(2)"]),
    (r"\frac{1 \pm \sqrt{5}}{2}", [r"\frac{1+\sqrt5}{2}, \frac{1-\sqrt5}{2}", "x = (1 ± √5)/2"], ["(1 + √5)/2"]),
    ("(1,-1),(-1,1)", [r"(\pm 1, \mp 1)"], [r"(\pm 1, \pm 1)"]),
    (r"-2+2 \sqrt{3} i", [r"-2 + 2i\sqrt{3}"], [r"-2 - 2i\sqrt{3}"]),
    (r"\frac{1}{1+i}", ["(1 - i)/2"], ["(1 + i)/2"]),
    ("R - r", ["-r + R"], ["r - R", "0"]),
    ("E_{1} + I_{0}", ["I_0 + E_1"], ["E_2 + I_0"]),
    ("f(n)=n^2", ["f(x) = x^2"], ["f(x) = x^3"]),
    ("(1,2)", ["(x, y) = (1, 2)", "⟨1, 2⟩", r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}"], [r"\{1, 2\}"]),
    (r"\begin{pmatrix} 1 & 2 \\ 3 & 4 \end{pmatrix}", ["[[1, 2], [3, 4]]"], ["[[1, 3], [2, 4]]"]),
    ("(5,2),(7,2)", ["p = 7, q = 2 or p = 5, q = 2"], ["p = 5, q = 2", "p = 2, q = 5; p = 2, q = 7"]),
    ("(2,1)", [r"\big(2, 1\big)", "(2, 1)^T", r"\begin{cases} x = 2 \\ y = 1 \end{cases}"], ["(1, 2)^T"]),
    (r"\left\{\begin{array}{l}x=2 \\ y=1\end{array}\right.", ["y = 1, x = 2"], ["x = 1, y = 2", "y = 1"]),
    (r"\begin{pmatrix} 1 \\ 2 \end{pmatrix}", [r"\left[\begin{array}{c} 1 \\ 2 \end{array}\right]"], ["(2, 1)"]),
    ("np.arcsin(10/13)", [r"\arcsin\frac{10}{13}"], [r"\arccos\frac{10}{13}"]),
    ("[0,2]", [r"P(0) \in [0, 2]", r"\{x \mid 0 \le x \le 2\}"], [r"\{x \mid 0 < x \le 2\}"]),
    (r"\left\lfloor \frac{m}{2} \right\rfloor", ["floor(m/2)", "⌊m/2⌋"], ["⌈m/2⌉", "m/2"]),
    (
        "9",
        ["x = 9", "f(2) = 9", "AB = 9", "3^2 = 9", "a_1 = 4 + 5 = 9"],
        ["x^2=9", "2x = 9", r"\sqrt{x} = 9", "|x| = 9"],
    ),
    ("7", [r"\angle ABC = 7^\circ", r"\text{Area} = 7"], ["5 = 7", "2 + 3 = 7", "x = 5 = 7", "x + 1 = 7", "x < 7"]),
    ("18", ["P(X = 2) = 18", "f^{-1}(3) = 18", "18 months"], ["18 divided by 2", r"18\,\mathrm{billion}"]),
    ("2, 3", ["x = 2, x = 3"], ["x^2 = 2, x = 3"]),
    ("x^2 + y^2 = 9", ["y^2 + x^2 = 9"], ["9"]),
    ("4:30 p.m.", ["4:30", "04:30 PM", r"4{:}30\,\text{pm}"], ["2:15 p.m.", "2:15", "2/15", "4:30 a.m."]),
    ("5:00", ["5:00 pm", "5 p.m."], ["7:00"]),
    ("1:10", ["1/10", "1 : 10"], ["2:20", "2:20 p.m."]),
    ("2:3", ["4:6", "2/3"], ["3:2"]),
    ("2020-01-05", [], ["2019-01-04", "2014"]),
    ("3-5", ["3–5"], ["4-6", "-2"]),
    ("BDAC", ["B, D, A, C", r"\text{BDAC}"], ["ABCD", r"\text{ABCD}"]),
    ("B, D, A, C", ["BDAC"], ["A, B, C, D"]),
    ("A, C", ["C, A", "A and C"], ["A"]),
    (r"\angle ABC", [], [r"\angle BAC"]),
    ("XIV", [], ["XVI"]),
    ("B D A C", ["BDAC"], ["A B C D"]),
    ("B-D-A-C", [], ["B-A-D-C"]),
    ("B1A2", [], ["A2B1"]),
    ("6", ["f(x + 1) = 6", "6 miles"], ["x(x + 1) = 6", r"\pi = 6", "6 mil", "6 thousandths", "6 sevenths"]),
    ("9492", ["They fly 9,492 feet", "She can dry 9492 shirts"], []),
    (
        "2",
        [],
        ["2 million", r"2\text{ billion dollars}", "$2 Million", "2 dozen", "2万", "2 thirds", "2 hours 5 minutes"],
    ),
    ("2.5 million", ["2,500,000", r"2.5\text{ million}"], ["2.5", "2.5 billion"]),
    (r"5 \text{ hours}", ["5", "5 hours"], ["5 minutes"]),
]
MARKS = [
    r"So \boxed{@}.",
    "2 + 9 = 11.\n\nAnswer: @",
    "Step 12.\n**Final answer:**\n\\[\n@\n\\]",
    "13. The answer is @.",
]


@pytest.mark.parametrize(("gold", "right", "wrong"), SPELLINGS, ids=[case[0] for case in SPELLINGS])
def test_a_value_gets_one_grade_however_it_is_spelled_and_marked(gold, right, wrong):
    expected = {mark.replace("@", text): text not in wrong for text in (gold, *right, *wrong) for mark in MARKS}
    scores = rewards.math_answer(completions=list(expected), answer=[gold] * len(expected))
    assert dict(zip(expected, scores, strict=True)) == expected


@pytest.mark.parametrize(
    ("prompt", "expected"),
    [
        ("2 + 5?\n<think>", [0, 1]),
        ([{"role": "assistant", "content": "<think>\nWell,"}], [0, 1]),
        ("Think in <think> tags. 2 + 5?", [1, 1]),
        ("2 + 5?<think>\n\n</think>\n", [1, 1]),
    ],
)
def test_thinking_that_the_prompt_opened_must_end(prompt, expected):
    assert rewards.math_answer([prompt] * 2, [r"\boxed{7}", r"</think>\boxed{7}"], answer=[7, 7]) == expected


def test_a_column_that_a_row_lacks_hides_no_gold_answer():
    assert rewards.math_answer(completions=["1", "2"], answer=["1", None], solution=[None, r"\boxed{2}"]) == [1, 1]


def test_math_answer_takes_messages_a_solution_column_and_any_thread():
    completions = [[{"role": "assistant", "content": "0.5"}]]
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(rewards.math_answer, completions=completions, solution=["1/2"]).result() == [1]
    with pytest.raises(ValueError, match="needs the column 'answer'"):
        rewards.math_answer(completions=completions)
