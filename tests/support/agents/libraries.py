"""Agents as their libraries' own guides write them. Each has one tool, `plant`, and gives 1 if it got typed values."""

import os

os.environ |= {  # before the imports, which read them
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LANGSMITH_TRACING": "false",
    "MSWEA_SILENT_STARTUP": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
}

import enum
import json
from functools import partial

import agents
import litellm
import pydantic
import pydantic_ai
from langchain.agents import create_agent
from langchain_anthropic import ChatAnthropic
from langchain_openai import ChatOpenAI
from pydantic_ai.models.anthropic import AnthropicModel
from pydantic_ai.models.openai import OpenAIChatModel, OpenAIResponsesModel
from pydantic_ai.providers.anthropic import AnthropicProvider
from pydantic_ai.providers.openai import OpenAIProvider

litellm.telemetry = False
litellm.suppress_debug_info = True
PLANTED = []


class Depth(enum.IntEnum):
    SHALLOW = 1
    DEEP = 2


class Plot(pydantic.BaseModel):
    row: int


def plant(trees: list[str], depth: Depth, plot: Plot) -> str:
    """Plant trees."""
    PLANTED.append((trees, depth, plot))
    return "planted"


def score(answer):
    planted, PLANTED[:] = PLANTED[:], []
    return answer == "Done." and planted == [(["ash", "elm"], Depth.DEEP, Plot(row=3))]


def dispatch(base_url, api_key, model, prompt, own_limit):
    PLANTED.clear()
    return globals()[prompt](base_url, api_key, model, own_limit)


def gardener(**settings):
    return agents.Agent("gardener", instructions="Be brief.", tools=[agents.function_tool(plant)], **settings)


def run_config(base_url, api_key, model, **settings):
    assert type(agents.trace("never started")).__name__ == "NoOpTrace", "traces would be sent to OpenAI"
    provider = agents.OpenAIProvider(base_url=base_url, api_key=api_key, **settings)
    return agents.RunConfig(model=model, model_provider=provider)


def agents_sdk(base_url, api_key, model, limit, use_responses=None, **options):
    settings = run_config(base_url, api_key, model, use_responses=use_responses)
    result = agents.Runner.run_sync(gardener(), "Plant.", max_turns=limit, run_config=settings, **options)
    return score(result.final_output)


async def agents_sdk_streamed(base_url, api_key, model, limit):
    result = agents.Runner.run_streamed(gardener(), "Plant.", run_config=run_config(base_url, api_key, model))
    raw = [event.data async for event in result.stream_events() if event.type == "raw_response_event"]
    return score([event.delta for event in raw if event.type == "response.output_text.delta"][-1])


def agents_sdk_hands_off(base_url, api_key, model, limit):
    manager = agents.Agent("manager", instructions="Hand it over.", handoffs=[gardener(output_type=Plot)])
    result = agents.Runner.run_sync(manager, "Plant.", run_config=run_config(base_url, api_key, model))
    return result.final_output == Plot(row=3) and score("Done.")


def with_litellm(base_url, api_key, model, limit, provider="openai"):
    arguments = pydantic.create_model("Arguments", trees=list[str], depth=Depth, plot=Plot)
    tool = {"type": "function", "function": {"name": "plant", "parameters": arguments.model_json_schema()}}
    messages = [{"role": "user", "content": "Plant."}]
    for _ in range(limit):
        answer = litellm.completion(f"{provider}/{model}", messages, tools=[tool], api_base=base_url, api_key=api_key)
        messages.append(reply := answer.choices[0].message)
        if not reply.tool_calls:
            return score(reply.content)
        for call in reply.tool_calls:
            given = arguments.model_validate_json(call.function.arguments, strict=True)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": plant(**dict(given))})
    return 0


def with_pydantic_ai(base_url, api_key, model, limit, kind=OpenAIChatModel, provider=OpenAIProvider):
    client = kind(model, provider=provider(base_url=base_url, api_key=api_key))
    agent = pydantic_ai.Agent(client, instructions="Be brief.", tools=[plant])
    return score(agent.run_sync("Plant.", usage_limits=pydantic_ai.UsageLimits(request_limit=limit)).output)


def with_langgraph(base_url, api_key, model, limit, kind=ChatOpenAI, **settings):
    agent = create_agent(kind(model=model, base_url=base_url, api_key=api_key, **settings), tools=[plant])
    state = agent.invoke({"messages": [("user", "Plant.")]}, {"recursion_limit": 2 * limit})
    return score(state["messages"][-1].text)


def mini_swe_agent(base_url, api_key, model, limit):
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_model import LitellmModel

    client = LitellmModel(model_name=f"openai/{model}", model_kwargs={"api_base": base_url, "api_key": api_key})
    templates = {"system_template": "Be brief.", "instance_template": "{{task}}"}
    agent = DefaultAgent(client, LocalEnvironment(), step_limit=limit, **templates)
    return agent.run("Plant.").get("submission", "").strip() == "Done." and "planted" in json.dumps(agent.messages)


agents_sdk_chat = partial(agents_sdk, use_responses=False)
agents_sdk_chained = partial(agents_sdk, auto_previous_response_id=True)
litellm_responses = partial(with_litellm, provider="openai/responses")
litellm_messages = partial(with_litellm, provider="anthropic")
pydantic_ai_responses = partial(with_pydantic_ai, kind=OpenAIResponsesModel)
pydantic_ai_messages = partial(with_pydantic_ai, kind=AnthropicModel, provider=AnthropicProvider)
langgraph_responses = partial(with_langgraph, use_responses_api=True)
langgraph_messages = partial(with_langgraph, kind=ChatAnthropic)
