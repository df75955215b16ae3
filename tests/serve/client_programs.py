"""What an application would write with each client library, keeping its defaults.

It runs in the clients' own environment, as `client_programs.py NAME`, and prints the result as JSON. The
libraries find the server and its key in their usual environment variables.
"""

import asyncio
import json
import sys
from typing import Literal

from pydantic import BaseModel

MODEL, QUESTION = "tiny", "What is the weather in Oslo? It has rained all day."
MESSAGES = [{"role": "user", "content": QUESTION}]
asked = []


class Forecast(BaseModel):
    sky: Literal["wet", "dry"]
    is_windy: bool


class weather(BaseModel):
    city: str


def look_up(city: str) -> str:
    """The weather in a city."""
    asked.append(city)
    return "Rain"


def openai_chat_typed():
    from openai import OpenAI

    completion = OpenAI().chat.completions.parse(model=MODEL, messages=MESSAGES, response_format=Forecast)
    return completion.choices[0].message.parsed


def openai_responses_typed():
    from openai import OpenAI

    return OpenAI().responses.parse(model=MODEL, input=QUESTION, text_format=Forecast).output_parsed


def openai_responses_loop():
    import openai

    items, tools = list(MESSAGES), [openai.pydantic_function_tool(weather)]
    for _ in range(3):
        with openai.OpenAI().responses.stream(model=MODEL, input=items, tools=tools) as stream:
            response = stream.get_final_response()
        items += response.output
        for call in (item for item in response.output if item.type == "function_call"):
            output = look_up(call.parsed_arguments.city)
            items.append({"type": "function_call_output", "call_id": call.call_id, "output": output})
        if items[-1] is response.output[-1]:
            return response.output_text


def agents_typed():
    from agents import Agent, Runner

    return Runner.run_sync(Agent("forecaster", model=MODEL, output_type=Forecast), QUESTION).final_output


def _agent():
    from agents import Agent, function_tool

    tool = function_tool(look_up, name_override="weather")
    return Agent("forecaster", instructions="Be brief.", model=MODEL, tools=[tool])


def agents_loop():
    from agents import Runner

    return Runner.run_sync(_agent(), QUESTION).final_output


async def agents_streamed_loop():
    from agents import Runner

    run = Runner.run_streamed(_agent(), QUESTION)
    async for _ in run.stream_events():
        pass
    return run.final_output


def pydantic_ai_typed():
    from pydantic_ai import Agent

    return Agent(f"openai:{MODEL}", output_type=Forecast).run_sync(QUESTION).output


async def _pydantic_ai_loop(provider):
    from pydantic_ai import Agent, Tool

    async def ignore(_, events):
        async for _ in events:
            pass

    agent = Agent(f"{provider}:{MODEL}", tools=[Tool(look_up, name="weather")])
    return (await agent.run(QUESTION, event_stream_handler=ignore)).output


def pydantic_ai_chat_loop():
    return _pydantic_ai_loop("openai-chat")


def pydantic_ai_responses_loop():
    return _pydantic_ai_loop("openai-responses")


def pydantic_ai_messages_loop():
    return _pydantic_ai_loop("anthropic")


def anthropic_typed():
    from anthropic import Anthropic

    client = Anthropic()
    message = client.messages.parse(model=MODEL, max_tokens=200, messages=MESSAGES, output_format=Forecast)
    count = client.messages.count_tokens(model=MODEL, messages=MESSAGES)
    assert count.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens
    return message.parsed_output


def anthropic_loop():
    from anthropic import Anthropic, beta_tool

    tools = [beta_tool(look_up, name="weather")]
    runner = Anthropic().beta.messages.tool_runner(
        model=MODEL, max_tokens=200, messages=MESSAGES, tools=tools, stream=True
    )
    return runner.until_done().content[-1].text


def langchain_typed():
    from langchain_openai import ChatOpenAI

    return ChatOpenAI(model=MODEL).with_structured_output(Forecast).invoke(QUESTION)


if __name__ == "__main__":
    result = globals()[sys.argv[1]]()
    result = asyncio.run(result) if asyncio.iscoroutine(result) else result
    print(
        json.dumps(
            {"result": result.model_dump() if isinstance(result, Forecast) else result, "asked": asked}
        )
    )
