"""The official OpenAI client through warmpath."""

import io
import random
import time
import wave

import openai
import pytest
from openai.types.chat import ChatCompletionFunctionToolParam, ChatCompletionMessageParam

from conftest import CAPITAL, CITY, ENDLESS, WEATHER, inflight, must_force_tools, wait_until_idle

llamacpp, vllm, simulator = pytest.mark.llamacpp, pytest.mark.vllm, pytest.mark.simulator


def say(text: str) -> list[ChatCompletionMessageParam]:
    return [{"role": "user", "content": text}]


@llamacpp
@vllm
def test_models(oai: openai.OpenAI) -> None:
    assert "smol" in [model.id for model in oai.models.list()]
    assert oai.models.retrieve("smol").id == "smol"


@llamacpp
@vllm
def test_stream_equals_whole_answer(oai: openai.OpenAI) -> None:
    whole = oai.chat.completions.create(model="smol", messages=say(CAPITAL), max_tokens=7)
    assert "Paris" in (whole.choices[0].message.content or "")
    assert whole._request_id
    with oai.chat.completions.stream(
        model="smol", messages=say(CAPITAL), max_tokens=7, stream_options={"include_usage": True}
    ) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
        usage = stream.current_completion_snapshot.usage
    assert text == whole.choices[0].message.content
    assert usage and whole.usage and usage.total_tokens == whole.usage.total_tokens


@llamacpp
@vllm
def test_completions(oai: openai.OpenAI) -> None:
    chunks = oai.completions.create(
        model="smol", prompt="«Paris» is a city. The capital of France is", max_tokens=4, stream=True
    )
    assert "Paris" in "".join(chunk.choices[0].text for chunk in chunks)


@llamacpp
@vllm
def test_tool_round_trip(oai: openai.OpenAI) -> None:
    tools: list[ChatCompletionFunctionToolParam] = [
        {"type": "function", "function": {"name": "weather", "parameters": CITY}}
    ]
    with oai.chat.completions.stream(
        model="smol",
        messages=say(WEATHER),
        tools=tools,
        tool_choice="required" if must_force_tools() else "auto",
        max_tokens=60,
    ) as stream:
        stream.until_done()
        call, *_ = stream.current_completion_snapshot.choices[0].message.tool_calls or []
    name, arguments = call.function.name, call.function.arguments
    assert (name, "".join(arguments.split())) == ("weather", '{"city":"Paris"}')
    history: list[ChatCompletionMessageParam] = [
        *say(WEATHER),
        {
            "role": "assistant",
            "tool_calls": [{"id": call.id, "type": "function", "function": {"name": name, "arguments": arguments}}],
        },
        {"role": "tool", "tool_call_id": call.id, "content": "«Sunny»"},
    ]
    usage = oai.chat.completions.create(model="smol", messages=history, tools=tools, max_tokens=4).usage
    assert usage and usage.prompt_tokens_details
    assert (usage.prompt_tokens_details.cached_tokens or 0) > usage.prompt_tokens // 2, (
        "the result went to a cold engine"
    )


@llamacpp
@vllm
def test_errors(oai: openai.OpenAI) -> None:
    with pytest.raises(openai.NotFoundError, match="absent") as ours:
        oai.chat.completions.create(model="absent", messages=say("hi"))
    assert ours.value.code == "model_not_found"
    assert ours.value.request_id
    with pytest.raises(openai.BadRequestError, match="context"):
        oai.chat.completions.create(model="smol", messages=say("word " * 9000), stream=True)
    with pytest.raises(openai.NotFoundError):
        oai.files.list()


@llamacpp
@vllm
def test_cancellation(oai: openai.OpenAI) -> None:
    with oai.chat.completions.create(
        model="smol", messages=say("Count."), max_tokens=8000, stream=True, extra_body=ENDLESS
    ) as stream:
        next(stream)
        assert inflight() == 1
    wait_until_idle()
    with pytest.raises(openai.APITimeoutError):
        oai.chat.completions.create(
            model="smol", messages=say("Count."), max_tokens=8000, extra_body=ENDLESS, timeout=1
        )
    wait_until_idle()


@llamacpp
@vllm
def test_streamed_response(oai: openai.OpenAI) -> None:
    events = list(oai.responses.create(model="smol", input=CAPITAL, max_output_tokens=12, stream=True))
    assert "Paris" in "".join(event.delta for event in events if event.type == "response.output_text.delta")
    assert events[-1].type == "response.completed"


@vllm
@simulator
def test_response_chains(oai: openai.OpenAI) -> None:
    """An engine knows only its own responses, so a follow-up that strays is a 404."""
    engines = set()
    for chain in range(24):
        first = oai.responses.with_raw_response.create(
            model="smol", input=f"{chain} {random.random()}", max_output_tokens=3
        )
        engines.add(first.headers["x-warmpath-endpoint"])
        events = oai.responses.create(
            model="smol", input="More.", previous_response_id=first.parse().id, max_output_tokens=3, stream=True
        )
        (second,) = [event.response.id for event in events if event.type == "response.created"]
        third = oai.responses.create(model="smol", input="More.", previous_response_id=second, max_output_tokens=3)
        assert oai.responses.retrieve(third.id).output_text == third.output_text != ""
    assert len(engines) == 2
    with pytest.raises(openai.NotFoundError):
        oai.responses.retrieve("resp_absent")


@vllm
def test_background_responses(oai: openai.OpenAI) -> None:
    endless = oai.responses.create(model="smol", input="Count.", max_output_tokens=8000, background=True)
    assert oai.responses.cancel(endless.id).status == "cancelled"
    short = oai.responses.create(model="smol", input=CAPITAL, background=True)
    deadline = time.monotonic() + 60
    while short.status != "completed" and time.monotonic() < deadline:
        time.sleep(0.05)
        short = oai.responses.retrieve(short.id)
    assert short.output_text == "Paris"


@pytest.mark.whisper
def test_transcription(oai: openai.OpenAI) -> None:
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes(random.randbytes(7 * 2 * 16000))
    audio = ("a.wav", file.getvalue())
    whole = oai.audio.transcriptions.create(model="smol", file=audio, language="en", prompt="«Paris»")
    assert whole.text.strip() == "Paris"
    assert whole.usage and whole.usage.type == "duration" and whole.usage.seconds == 7
    # vLLM's events are not OpenAI's, but the client passes their fields on.
    events = oai.audio.transcriptions.create(model="smol", file=audio, language="en", prompt="«Paris»", stream=True)
    deltas = [event.model_dump(warnings=False)["choices"][0]["delta"] for event in events]
    assert "".join(delta["content"] for delta in deltas).strip() == "Paris"


@simulator
def test_multipart(oai: openai.OpenAI) -> None:
    audio = ("a.wav", random.randbytes(3_000_000))
    assert oai.audio.transcriptions.create(model="smol", file=audio).text.startswith("3000000 bytes")
    with pytest.raises(openai.NotFoundError, match="absent"):
        oai.audio.transcriptions.create(model="absent", file=audio)


@simulator
def test_wrong_key(oai: openai.OpenAI) -> None:
    with pytest.raises(openai.AuthenticationError):
        oai.with_options(api_key="wrong").models.list()


@simulator
def test_cut_streams_raise(oai: openai.OpenAI) -> None:
    with pytest.raises(openai.APIError):
        list(oai.chat.completions.create(model="cut", messages=say("hi"), stream=True))
    with pytest.raises(openai.APIError):
        list(oai.responses.create(model="cut", input="hi", stream=True))


@simulator
def test_overload(oai: openai.OpenAI) -> None:
    with (
        oai.chat.completions.create(model="busy", messages=say("hi"), stream=True),
        pytest.raises(openai.RateLimitError) as refusal,
    ):
        oai.chat.completions.create(model="busy", messages=say("hi"))
    assert int(refusal.value.response.headers["retry-after"]) >= 1
    wait_until_idle()
