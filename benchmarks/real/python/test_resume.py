"""The official OpenAI client, while the engine that answers it is killed."""

import json
import os
import signal

import openai
import pytest

TOKENS = 48
EVENTS_BEFORE_THE_KILL = 8


def count(oai: openai.OpenAI, kill: bool) -> tuple[str, list[str], tuple[int, int]]:
    """Returns the text, the roles and reasons for finishing, and the usage."""
    response = oai.chat.completions.with_raw_response.create(
        model="smol",
        messages=[{"role": "user", "content": "Continue this list up to 100: 1, 2, 3, 4, 5, 6,"}],
        max_tokens=TOKENS,
        stream=True,
        stream_options={"include_usage": True},
    )
    chunks = []
    for chunk in response.parse():
        chunks.append(chunk)
        if kill and len(chunks) == EVENTS_BEFORE_THE_KILL:
            engines = json.loads(os.environ["WARMPATH_ENGINE_PIDS"])
            os.kill(engines[response.headers["X-Warmpath-Endpoint"]], signal.SIGKILL)
    assert len({chunk.id for chunk in chunks}) == 1
    choices = [choice for chunk in chunks for choice in chunk.choices]
    (usage,) = [chunk.usage for chunk in chunks if chunk.usage]
    return (
        "".join(choice.delta.content or "" for choice in choices),
        [mark for choice in choices for mark in (choice.delta.role, choice.finish_reason) if mark],
        (usage.prompt_tokens, usage.completion_tokens),
    )


@pytest.mark.killed
def test_an_answer_outlives_its_engine(oai: openai.OpenAI) -> None:
    whole = count(oai, kill=False)
    assert whole[1] == ["assistant", "length"]
    assert count(oai, kill=True) == whole
