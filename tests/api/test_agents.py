"""Agent frameworks complete a tool loop. Their tracing is off, so they talk only to the server.

SmolLM2-135M is too small to choose well, so the first turn requires a call and the second forbids one.
"""

import asyncio
from typing import Literal

import pytest


@pytest.fixture(autouse=True)
def no_tracing(monkeypatch):
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    for name in ["LANGSMITH_TRACING", "LANGSMITH_TRACING_V2", "LANGCHAIN_TRACING_V2"]:
        monkeypatch.setenv(name, "false")


@pytest.fixture
def asked():
    return []


@pytest.fixture
def tide(asked):
    def tide(port: Literal["Oban"]) -> str:
        """The height of the tide at a port."""
        asked.append(port)
        return "2.1 m"

    return tide


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", ["chat", "responses"])
def test_langchain_completes_a_tool_loop(smollm2_server, tide, asked, route, streamed):
    from langchain.agents import create_agent
    from langchain.agents.middleware import wrap_model_call
    from langchain_openai import ChatOpenAI

    @wrap_model_call
    def call_then_answer(request, handler):
        choice = "none" if asked else "required"
        return handler(request.override(tool_choice=choice, model_settings={"parallel_tool_calls": False}))

    model = ChatOpenAI(
        base_url=f"{smollm2_server.url}/v1",
        api_key="unused",
        model=smollm2_server.model,
        temperature=0,
        max_tokens=80,
        max_retries=0,
        streaming=streamed,
        use_responses_api=route == "responses",
    )
    agent = create_agent(model, [tide], middleware=[call_then_answer])
    messages = agent.invoke({"messages": [("user", "Tide at Oban?")]}, {"recursion_limit": 6})["messages"]
    assert [message.type for message in messages] == ["human", "ai", "tool", "ai"]
    assert asked == ["Oban"] and messages[-1].text


@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize("route", ["chat", "responses"])
def test_the_agents_sdk_completes_a_tool_loop(smollm2_server, tide, asked, route, streamed):
    import agents
    from openai import AsyncOpenAI

    agents.set_tracing_disabled(True)
    settings = agents.ModelSettings(temperature=0, max_tokens=200, tool_choice="required", parallel_tool_calls=False)

    class ThenAnswer(agents.RunHooks):
        async def on_tool_end(self, context, agent, tool, result):
            agent.model_settings.tool_choice = "none"

    async def converse():
        async with AsyncOpenAI(base_url=f"{smollm2_server.url}/v1", api_key="unused", max_retries=0) as client:
            model = agents.OpenAIChatCompletionsModel if route == "chat" else agents.OpenAIResponsesModel
            agent = agents.Agent(
                name="harbourmaster",
                model=model(smollm2_server.model, client),
                model_settings=settings,
                tools=[agents.function_tool(tide)],
                reset_tool_choice=False,
                output_type=Literal["2.1 m", "unknown"],
            )
            options = {"hooks": ThenAnswer(), "max_turns": 2}
            if not streamed:
                return await agents.Runner.run(agent, "Tide at Oban?", **options)
            result = agents.Runner.run_streamed(agent, "Tide at Oban?", **options)
            async for _ in result.stream_events():
                pass
            return result

    result = asyncio.run(converse())
    assert [item.type for item in result.new_items] == [
        "tool_call_item",
        "tool_call_output_item",
        "message_output_item",
    ]
    assert asked == ["Oban"] and result.final_output in ["2.1 m", "unknown"]
