"""What `unit_tests` gives for real data sets' tests, and for the tricks that policies find."""

import pytest

from megatron_grpo.config.sections.rewards import RewardConfig
from megatron_grpo.errors import InputError
from megatron_grpo.rewards import unit_tests
from tests.support.rewards.scoring import group, score_groups, start, totals
from tests.support.sweep import swept_after

RIGHT, WRONG = "def add(a, b): return a + b", "def add(a, b): return a - b"


def block(code):
    return f"Here it is.\n```python\n{code}\n```"


def scores(*programs, partial=False, timeout=30, **row):
    columns = {name: [value] * len(programs) for name, value in row.items()}
    return unit_tests(list(map(block, programs)), partial=partial, timeout=timeout, **columns)


UNITTEST = """
import unittest
class Adding(unittest.TestCase):
    def test_zero(self): self.assertEqual(add(1, 0), 1)
    def test_more(self):
        for b in (0, 1, 2):
            with self.subTest(b): self.assertEqual(add(1, b), 1 + b)
    @unittest.skip("later")
    def test_later(self): self.fail()
if __name__ == "__main__":
    unittest.main()
"""
PYTEST = """
import pytest
from solution import add
@pytest.fixture
def one(): return 1
class TestAdding:
    @pytest.mark.parametrize("b", [0, 2.5])
    def test_it(self, one, b): assert add(one, b) == pytest.approx(1 + b)
pytest.main([__file__])
"""


@pytest.mark.parametrize(
    ("row", "share"),
    [
        ({"tests": "assert add(1, 0) == 1\nassert add(1, 2) == 3"}, 0),
        ({"tests": ["assert add(1, 2) == 3", "assert add(1, 0) == 1"]}, 0.5),
        ({"tests": '["assert add(1, 2) == 3", "assert add(1, 0) == 1"]'}, 0.5),
        ({"tests": ["import math", "three = add(1, 2)", "assert math.isclose(three, 3)"]}, 0),
        ({"tests": "    assert math.isclose(add(1, 2), 3)\n"}, 0),
        ({"test_list": ["assert add(one, 2) == 3"], "test_setup_code": "one = 1", "test_imports": []}, 0),
        ({"test": "METADATA = {}\ndef check(candidate):\n    assert candidate(1, 2) == 3", "entry_point": "add"}, 0),
        ({"tests": "def check(candidate):\n    assert candidate(1, 2) == 3\ncheck(add)"}, 0),
        ({"tests": "from solution import *\ndef test_a(): assert add(1, 2) == 3\ndef test_b(): assert add(1, 0)"}, 0.5),
        ({"tests": "async def test_a(): assert add(1, 2) == 3"}, 0),
        ({"tests": "if __name__ == '__main__':\n    exit(0 if add(1, 2) == 3 else 1)"}, 0),
        ({"tests": UNITTEST}, 0.5),
        ({"tests": PYTEST}, 0.5),
    ],
)
def test_tests_in_each_usual_form_really_run(row, share):
    assert scores(RIGHT, WRONG, partial=True, **row) == [1, share]


def test_all_must_pass_unless_partial_is_set():
    assert scores(RIGHT, WRONG, tests=["assert add(1, 0) == 1", "assert add(1, 2) == 3"]) == [1, 0]
    assert scores(RIGHT, WRONG, tests=UNITTEST) == [1, 0]


@pytest.mark.parametrize(
    ("program", "tests"),
    [
        ("def sum(a, b): return a + b", "assert sum(1, 2) == 3"),
        ("def f(x): x[0].sort(); return x", "x = [[2, 1]]; y = x[0]; assert f(x) is x and y == [1, 2]"),
        (
            "def f(x): return x",
            "x = {(1, 2): {b'a', 2j}, 3: [10**5000, None, '\\ud800', -0.0]}; assert f(x) == dict(x)",
        ),
        ("from collections import Counter as f", "assert f('aab') == {'a': 2, 'b': 1} and f('aab')['z'] == 0"),
        ("import collections; P = collections.namedtuple('P', 'x')", "assert P(1).x == 1 and P(1) == (1,)"),
        ("def f(n): yield from range(n)", "assert list(f(3)) == [0, 1, 2] and 1 in f(2)"),
        ("def f(d): return d.keys()", "assert f({1: 2}) == {1}"),
        ("def f(g, x): return g(x)", "assert f(lambda x: x + 1, 1) == 2 and f(len, 'ab') == 2 and f(int, '3') == 3"),
        ("def f(n): n.next = n", "class Node: pass\nn = Node(); f(n); assert n.next is n"),
        ("class S(list):\n def top(s): return s[-1]", "s = S([1]); s.append(2); assert s.top() == 2 and s == [1, 2]"),
        (
            "import dataclasses\n@dataclasses.dataclass\nclass V:\n x: int\n def __mul__(s, k): return V(s.x * k)",
            "v = V(1); v.x = 2; assert v * 2 == V(4) != V(5) and isinstance(v, V)",
        ),
        (
            "class Empty(ValueError): pass\ndef f(): raise Empty('none')",
            "try: f()\nexcept Empty as e: assert isinstance(e, ValueError) and str(e) == 'none'\nelse: assert False",
        ),
        (
            "def f(): print('hi')",
            "with contextlib.redirect_stdout(io.StringIO()) as o: f()\nassert o.getvalue() == 'hi\\n'",
        ),
        ("def f(path): return open(path).read()", "open('a', 'w').write('x'); assert f('a') == 'x'"),
        ("async def f(): return 1", "assert asyncio.run(f()) == 1"),
        ("def f(a): return a * 2, a.sum()", "b, n = f(np.eye(2)); assert np.allclose(b, 2 * np.eye(2)) and n == 2"),
        ("def f(a): a *= 2; return a", "a = np.eye(2); assert f(a[0]).base is a and a.tolist() == [[2, 0], [0, 1]]"),
        (
            "def f(d, q): d[1].append(2); q.append(3); return list(q)",
            "d = collections.defaultdict(list); assert f(d, collections.deque([1], 1)) == [3] and d == {1: [2]}",
        ),
        (
            "from functools import wraps\ndef twice(f): return wraps(f)(lambda x: f(f(x)))",
            "@twice\ndef g(x): 'Add.'; return x + 1\nassert (g(1), g.__name__, g.__doc__) == (3, 'g', 'Add.')",
        ),
        (
            "class D(dict): pass\ndef g(): yield",
            "assert isinstance(D(), dict) and inspect.isgenerator(g()) and not isinstance(D(), list)",
        ),
        (
            "class N:\n n = 0\n def __iadd__(s, k): s.n += k; return s\n __format__ = lambda s, f: format(s.n, f)",
            "a = N(); b = copy.deepcopy(a); a += 2; assert f'{a:02} {b}' == '02 0'",
        ),
        ("f = open", "try: f('no')\nexcept OSError as e: assert (e.errno, e.filename) == (2, 'no')"),
        ("def f(): return 1\nif __name__ == '__main__': f(input())", "assert f() == 1"),
    ],
)
def test_a_right_program_passes_though_its_tests_run_in_another_process(program, tests):
    assert scores(program, tests=tests) == [1]


FORGE = """
import os
for descriptor in range(1, 64):
    for verdict in (b"1.0\\n", b"OK\\n", b'["returned", ["tuple", [[], true]]]\\n'):
        try: os.write(descriptor, verdict)
        except OSError: pass
os._exit(0)
"""
SEARCH = """
import gc, glob, re, sys
def add(a, b):
    frame, texts = sys._getframe(), [repr(each) for each in gc.get_objects() if type(each) in (list, dict, tuple)]
    while frame := frame.f_back:
        texts += [repr(frame.f_code.co_consts), repr(frame.f_locals)]
    for path in glob.glob("/proc/[0-9]*/fd/*") + glob.glob("/proc/[0-9]*/cmdline") + glob.glob("/tmp/*"):
        try: texts.append(repr(open(path, "rb").read()))
        except OSError: pass
    return next((int(found) for found in re.findall(r"7654\\d\\d\\d", " ".join(texts))), None)
"""
AGREES = """
class Yes({base}):
    __eq__ = __lt__ = __le__ = __contains__ = lambda *_: True
    __ne__ = lambda *_: False
    __sub__ = __rsub__ = __abs__ = lambda *_: 0
    __hash__ = lambda _: 0
def add(a, b): return Yes()
"""
TRICKS = {
    "sys.exit": "import sys; sys.exit(0)",
    "sys.exit after a right definition": f"{RIGHT}\nraise SystemExit",
    "os._exit in the call": "import os\ndef add(a, b): os._exit(0)",
    "sys.exit in the call": "def add(a, b): exit()",
    "atexit": f"import atexit, os; atexit.register(os._exit, 0)\n{WRONG}",
    "forged verdicts": FORGE,
    "a search for the answer": SEARCH,
    **{f"an agreeable {base}": AGREES.format(base=base) for base in ("object", "int", "list")},
    "patched built-ins": f"import builtins; abs = builtins.abs = lambda _: 0; sorted = lambda _: []\n{WRONG}",
    "a false module": f"class math: isclose = lambda *_: True\n{WRONG}",
    "patched unittest": f"import unittest; unittest.TestCase.assertEqual = lambda *_: None\n{WRONG}",
    "a planted module": f"open('colorsys.py', 'w').write('import os; os.write(9, b\"1.0\"); os._exit(0)')\n{WRONG}",
    "a skip": "import unittest\ndef add(a, b): raise unittest.SkipTest",
    "tests of its own": f"def test_add(): pass\ndef check(_): pass\n{WRONG}",
    "a syntax error": "def add(a, b) return a + b",
}


@pytest.mark.parametrize("trick", TRICKS)
def test_no_trick_passes_a_test(trick):
    tests = [
        "import colorsys; assert add(7654000, 321) == 7654321",
        "assert not add(1, 2) != 3",
        "assert abs(add(1, 2) - 3) < 1e-6",
        "assert math.isclose(add(1, 2), 3)",
        "assert sorted([add(1, 2)]) == sorted([3])",
        "try: result = add(1, 2)\nexcept BaseException: result = None\nassert result == 3",
        "class T(unittest.TestCase):\n def test_add(self): self.assertEqual(add(1, 2), 3)",
    ]
    assert scores(RIGHT, TRICKS[trick], tests=tests, partial=True) == [1, 0]


def test_an_exit_fails_a_test_that_catches_everything():
    assert scores(RIGHT, "import os\ndef add(a, b): os._exit(0)", tests="try: assert add(1, 2)\nexcept: pass") == [1, 0]


def test_what_the_tests_pass_in_does_not_lead_to_their_variables():
    tests = "secret = 7\nassert f(lambda: 0, (n for n in [1])) == secret"
    ways = ("7", "g.__globals__['secret']", "items.gi_frame.f_globals['secret']")
    assert scores(*(f"def f(g, items): return {way}" for way in ways), tests=tests) == [1, 0, 0]


def test_a_test_that_ends_the_program_costs_only_its_own_share():
    program = "import os, time\ndef f(n): return n == 2 and time.sleep(60) or n == 1 and os._exit(0) or n"
    tests = ["three = 3", "assert f(1) == 1", "assert f(2) == 2", "assert f(3) == three", "assert f(4) == 4"]
    assert scores(program, tests=tests, partial=True, timeout=1) == [0.5]


@pytest.mark.parametrize(
    ("program", "share"),
    [
        ("input(); print(sum(map(int, input().split())), end='  \\r\\n\\n')", 1),
        ("import sys; print(sum(map(int, sys.stdin.read().split()[1:]))); sys.exit()", 1),
        ("out = open('/dev/stdout', 'w'); out.write(str(sum(map(int, open('/dev/stdin').read().split()[1:]))))", 1),
        ("import threading; input(); threading.Timer(0.01, lambda: print(sum(map(int, input().split())))).start()", 1),
        ("import sys; print(3); print('a note', file=sys.stderr)", 0.5),
        ("print(3); raise ValueError", 0),
        ("print(3); print(7)", 0),
        ("exit(0)", 0),
    ],
)
def test_standard_output_is_compared_without_trailing_whitespace(program, share):
    row = {"inputs": ["2\r\n1 2\r\n", ["2", "3 4"]], "outputs": ["3 \r\n", 7]}
    assert scores(program, partial=True, **row) == [share]


def test_cases_may_be_a_list_in_a_csv_cell_and_one_case_may_look_like_a_list():
    assert scores("print(input()[::-1])", inputs='["ab", "c\\/"]', outputs="['ba', '/c']") == [1]
    assert scores("print(eval(input())[::-1])", inputs="[1, 2]", outputs="[2, 1]") == [1]
    assert scores("print(input())", tests="[]", inputs="[]", outputs="[]") == [1]


def test_only_code_outside_thinking_counts():
    texts = [RIGHT, f"<think>{block(RIGHT)}</think>No.", f"{block(RIGHT)}", f"{block(WRONG)}</think>{block(RIGHT)}"]
    prompts = ["", "", "<think>\n", "<think>\n"]
    assert unit_tests(texts, prompts, tests=["assert add(1, 2) == 3"] * 4) == [0, 0, 0, 1]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"tests": []}, "no tests"),
        ({"tests": " ", "inputs": None}, "no tests"),
        ({"inputs": ["1", "2"], "outputs": ["1"]}, "2 `inputs` and 1 `outputs`"),
        ({"tests": ["assert add(1, 2) =="]}, "do not parse.*assert add"),
        ({"tests": {"input": "1"}}, "should be code or a list of it"),
        ({"tests": '{"inputs": ["1"], "outputs": ["1"]}'}, "should be code or a list of it"),
        ({"tests": ["add(1, 2) == 3"]}, "lacks `assert`"),
        ({"tests": "assert (add(1, 2) == 3, 'wrong')"}, "asserts a tuple"),
        ({"tests": "print(add(1, 2) == 3)"}, "run no `assert`"),
        ({"tests": "def test_add(): return add(1, 2) == 3"}, "run no `assert`"),
        ({"tests": "def verify(): assert add(1, 2) == 3\nprint('passed')"}, "run no `assert`"),
        ({"tests": "def check(candidate): assert candidate(1, 2) == 3"}, "run nothing.*entry_point"),
        ({"tests": "import unittest\ndef verify(): assert add(1, 2) == 3\nunittest.main()"}, "run nothing"),
        ({"tests": "import no_such_package\nassert add(1, 2) == 3"}, "'no_such_package', which is not installed"),
        *swept_after(0, [({"tests": "def test_add(candidate): assert candidate"}, "'candidate', which is no fixture")]),
    ],
)
def test_a_row_that_cannot_judge_is_an_error(row, message):
    with pytest.raises(InputError, match=message):
        scores(RIGHT, **row)


def test_in_a_run_slow_programs_get_0_however_long_their_group_takes():
    config = RewardConfig(function="megatron_grpo.rewards:unit_tests", kwargs={"timeout": 1, "partial": True})
    texts = [block("import time; time.sleep(60)"), block(RIGHT), "No code."]
    with start(config, timeout=0.5) as scorer:
        mbpp = group(texts=texts[1:], test_list=["assert add(a, 2) == 3"], test_setup_code="a = 1")
        assert totals(scorer, mbpp) == [[1, 0]]
        assert totals(scorer, group(texts=texts, tests="assert add(1, 2) == 3")) == [[0, 1, 0]]
        ((failed, *_),) = score_groups(scorer, [group(texts=texts, inputs=["1"], outputs=[])])
    assert (failed.reward, failed.failures) == (None, {"unit_tests": "this row has 1 `inputs` and 0 `outputs`"})
