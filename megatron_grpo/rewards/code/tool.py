"""A tool for agents: `agent.tools: [megatron_grpo.rewards:run_python]`."""

from megatron_grpo.config.sections.rewards import UnitTestsSettings
from megatron_grpo.rewards.code.blocks import last_code_block
from megatron_grpo.rewards.code.inside.limits import Job
from megatron_grpo.rewards.code.sandbox import close_idle_sandboxes, require_sandbox, run_program

_LIMITS = UnitTestsSettings()
_MAX_CHARACTERS = 4000  # the output goes into the model's context

require_sandbox()  # at import, so that a run refuses before step 1, where a failed call would only be told to the model


def run_python(code: str) -> str:
    """Run a Python program, and return what it prints. Each call starts afresh, and has no network.

    Args:
        code: The whole program. Print the values that you want to see.
    """
    program = last_code_block(code) if code.lstrip().startswith("```") else code
    result = run_program(Job(_LIMITS.timeout, _LIMITS.memory_mib, shows_errors=True), program or "")
    close_idle_sandboxes()  # each of hundreds of episodes would keep one
    text, half = result.output, _MAX_CHARACTERS // 2
    if len(text) > _MAX_CHARACTERS:
        text = f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"
    return f"{text.rstrip()}\n[{result.failure}]".lstrip("\n") if result.failure else text
