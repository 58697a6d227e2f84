"""The agent of `megatron-grpo train smolagents`. Nothing in it knows that it is being trained."""

from smolagents import LogLevel, OpenAIModel, ToolCallingAgent, tool

from megatron_grpo.examples.multiply import multiply

_TOOLS = [tool(multiply)]


def solve(base_url: str, api_key: str, model: str, prompt: str, answer: str) -> float:
    """1 for the right final answer, and a little less for each step beyond the two that it takes."""
    client = OpenAIModel(model, api_base=base_url, api_key=api_key)
    agent = ToolCallingAgent(_TOOLS, client, max_steps=3, verbosity_level=LogLevel.OFF)
    result = agent.run(prompt)
    return float(str(result).strip() == answer) - 0.1 * max(0, agent.step_number - 3)
