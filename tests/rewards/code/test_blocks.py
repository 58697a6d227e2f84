import pytest

from megatron_grpo.rewards.code.blocks import last_code_block


@pytest.mark.parametrize(
    ("text", "code"),
    [
        ("a = 1", None),
        ("Use ```a = 1```\nas it is.", None),
        ("```python\n```", None),
        ("```python\na = 1\n```\nBetter:\n```py\na = 2\n```\nDone.", "a = 2"),
        ("```\na = 1\n```", "a = 1"),
        ("```Python3\r\na = 1\r\n```\r\n", "a = 1"),
        ("~~~python\na = 1\n~~~", "a = 1"),
        ("```python\na = 1\n```\nIt prints:\n```text\n1\n```", "a = 1"),
        ("1. Write:\n   ```python\n   if a:\n       b\n   ```", "if a:\n    b"),
        ("<answer>```python\na = 1\n```</answer>", "a = 1"),
        ("Here: ```python\na = 1```", "a = 1"),
        ("Put it in ``` marks.\n```python\na = 1\n```", "a = 1"),
        ("```python\na = 1\n```\n```python\na = ", "a ="),
        ('```python\ndef f():\n    """\n    ```\n    """\n```', 'def f():\n    """\n    ```\n    """'),
        ('````python\na = """\n```\n"""\n````', 'a = """\n```\n"""'),
    ],
)
def test_the_last_block_of_python_is_the_program(text, code):
    found = last_code_block(text)
    assert (found and found.rstrip()) == code
