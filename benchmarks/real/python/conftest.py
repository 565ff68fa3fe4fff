"""The official clients, aimed at the warmpath that the Go tests started.

A test's marks name the engines behind which it runs. Text between « and » is what vLLM's echo
device answers, and what the real model on llama.cpp is expected to say by itself.
"""

import json
import os
import time
from collections.abc import Iterator
from urllib.request import urlopen

import anthropic
import openai
import pytest

KEY = "test-key"


@pytest.fixture
def oai() -> Iterator[openai.OpenAI]:
    with openai.OpenAI(base_url=os.environ["WARMPATH_URL"] + "/v1", api_key=KEY, max_retries=0, timeout=120) as client:
        yield client


@pytest.fixture
def ant() -> Iterator[anthropic.Anthropic]:
    with anthropic.Anthropic(base_url=os.environ["WARMPATH_URL"], api_key=KEY, max_retries=0, timeout=120) as client:
        yield client


def inflight() -> int:
    with urlopen(os.environ["WARMPATH_ADMIN_URL"] + "/api/endpoints", timeout=30) as answer:
        return sum(endpoint["inflight"] for endpoint in json.load(answer))


def wait_until_idle() -> None:
    deadline = time.monotonic() + 30
    while inflight():
        assert time.monotonic() < deadline, "warmpath still holds a request"
        time.sleep(0.05)


def must_force_tools() -> bool:
    """The real model is too small to call a tool unless a grammar makes it."""
    return os.environ["WARMPATH_ENGINE"] == "llamacpp"


CAPITAL = "What is the capital of France? «Paris»"
WEATHER = 'Weather in Paris? «<tool_call>\n{"name": "weather", "arguments": {"city": "Paris"}}\n</tool_call>»'
CITY: dict[str, object] = {
    "type": "object",
    "properties": {"city": {"enum": ["Paris"]}},
    "required": ["city"],
    "additionalProperties": False,
}
ENDLESS = {"ignore_eos": True}
