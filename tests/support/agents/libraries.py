"""Agents as their libraries' own guides write them. Each has one tool, `plant`, and gives 1 if it got typed values."""

import os

os.environ |= {  # before the imports, which read them
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "MSWEA_SILENT_STARTUP": "1",
    "MSWEA_COST_TRACKING": "ignore_errors",
}

import enum
import json

import agents
import litellm
import openai
import pydantic
import pydantic_ai
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI
from pydantic_ai.models.openai import OpenAIChatModel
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


def agents_sdk(base_url, api_key, model, limit):
    provider = agents.MultiProvider(openai_base_url=base_url, openai_api_key=api_key, openai_use_responses=False)
    agent = agents.Agent("gardener", instructions="Be brief.", tools=[agents.function_tool(plant)], model=model)
    settings = agents.RunConfig(model_provider=provider)
    return score(agents.Runner.run_sync(agent, "Plant.", max_turns=limit, run_config=settings).final_output)


def with_litellm(base_url, api_key, model, limit):
    arguments = pydantic.create_model("Arguments", trees=list[str], depth=Depth, plot=Plot)
    tool = {"type": "function", "function": {"name": "plant", "parameters": arguments.model_json_schema()}}
    messages = [{"role": "user", "content": "Plant."}]
    for _ in range(limit):
        answer = litellm.completion(f"openai/{model}", messages, tools=[tool], api_base=base_url, api_key=api_key)
        messages.append(reply := answer.choices[0].message)
        if not reply.tool_calls:
            return score(reply.content)
        for call in reply.tool_calls:
            given = arguments.model_validate_json(call.function.arguments, strict=True)
            messages.append({"role": "tool", "tool_call_id": call.id, "content": plant(**dict(given))})
    return 0


def with_pydantic_ai(base_url, api_key, model, limit):
    provider = OpenAIProvider(openai_client=openai.AsyncOpenAI(base_url=base_url, api_key=api_key))
    agent = pydantic_ai.Agent(OpenAIChatModel(model, provider=provider), instructions="Be brief.", tools=[plant])
    return score(agent.run_sync("Plant.", usage_limits=pydantic_ai.UsageLimits(request_limit=limit)).output)


def with_langgraph(base_url, api_key, model, limit):
    agent = create_agent(ChatOpenAI(model=model, base_url=base_url, api_key=api_key), tools=[plant])
    state = agent.invoke({"messages": [("user", "Plant.")]}, {"recursion_limit": 2 * limit})
    return score(state["messages"][-1].content)


def mini_swe_agent(base_url, api_key, model, limit):
    from minisweagent.agents.default import DefaultAgent
    from minisweagent.environments.local import LocalEnvironment
    from minisweagent.models.litellm_model import LitellmModel

    client = LitellmModel(model_name=f"openai/{model}", model_kwargs={"api_base": base_url, "api_key": api_key})
    templates = {"system_template": "Be brief.", "instance_template": "{{task}}"}
    agent = DefaultAgent(client, LocalEnvironment(), step_limit=limit, **templates)
    return agent.run("Plant.").get("submission", "").strip() == "Done." and "planted" in json.dumps(agent.messages)
