"""The official Anthropic client through warmpath."""

import anthropic
import pytest
from anthropic.types import MessageParam, ToolChoiceParam, ToolParam

from conftest import CAPITAL, CITY, ENDLESS, WEATHER, inflight, must_force_tools, wait_until_idle

llamacpp, vllm, simulator = pytest.mark.llamacpp, pytest.mark.vllm, pytest.mark.simulator


def say(text: str) -> list[MessageParam]:
    return [{"role": "user", "content": text}]


@llamacpp
@vllm
def test_stream_equals_whole_answer(ant: anthropic.Anthropic) -> None:
    (block,) = ant.messages.create(model="smol", messages=say(CAPITAL), max_tokens=7).content
    assert block.type == "text" and "Paris" in block.text
    with ant.messages.stream(model="smol", messages=say(CAPITAL), max_tokens=7) as stream:
        assert stream.get_final_text() == block.text


@llamacpp
@vllm
def test_count_tokens(ant: anthropic.Anthropic) -> None:
    usage = ant.messages.create(model="smol", messages=say(CAPITAL), max_tokens=1).usage
    counted = ant.messages.count_tokens(model="smol", messages=say(CAPITAL)).input_tokens
    assert counted == usage.input_tokens + (usage.cache_read_input_tokens or 0)


@llamacpp
@vllm
def test_tool_round_trip(ant: anthropic.Anthropic) -> None:
    tools: list[ToolParam] = [{"name": "weather", "input_schema": CITY}]
    choice: ToolChoiceParam = {"type": "any"} if must_force_tools() else {"type": "auto"}
    with ant.messages.stream(
        model="smol", messages=say(WEATHER), tools=tools, tool_choice=choice, max_tokens=60
    ) as stream:
        call = next(block for block in stream.get_final_message().content if block.type == "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Paris"})
    history: list[MessageParam] = [
        *say(WEATHER),
        {"role": "assistant", "content": [{"type": "tool_use", "id": call.id, "name": call.name, "input": call.input}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": call.id, "content": "«Sunny»"}]},
    ]
    usage = ant.messages.create(model="smol", messages=history, tools=tools, max_tokens=4).usage
    assert (usage.cache_read_input_tokens or 0) > usage.input_tokens, "the result went to a cold engine"


@llamacpp
@vllm
def test_errors(ant: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.NotFoundError, match="absent") as ours:
        ant.messages.create(model="absent", messages=say("hi"), max_tokens=1)
    assert ours.value.type == "not_found_error"
    with pytest.raises(anthropic.BadRequestError, match="context"):
        ant.messages.create(model="smol", messages=say("word " * 9000), max_tokens=1)


@llamacpp
@vllm
def test_cancellation(ant: anthropic.Anthropic) -> None:
    with ant.messages.stream(
        model="smol", messages=say("Count from 1 to 1000."), max_tokens=8000, extra_body=ENDLESS
    ) as stream:
        next(stream.text_stream)
        assert inflight() == 1
    wait_until_idle()


@simulator
def test_wrong_key(ant: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.AuthenticationError) as refusal:
        ant.with_options(api_key="wrong").messages.create(model="smol", messages=say("hi"), max_tokens=1)
    assert refusal.value.type == "authentication_error"


@simulator
def test_cut_stream_raises(ant: anthropic.Anthropic) -> None:
    with pytest.raises(anthropic.APIError):
        list(ant.messages.create(model="cut", messages=say("hi"), max_tokens=16, stream=True))


@simulator
def test_overload(ant: anthropic.Anthropic) -> None:
    with (
        ant.messages.create(model="busy", messages=say("hi"), max_tokens=16, stream=True),
        pytest.raises(anthropic.RateLimitError) as refusal,
    ):
        ant.messages.create(model="busy", messages=say("hi"), max_tokens=1)
    assert refusal.value.type == "rate_limit_error"
    wait_until_idle()
