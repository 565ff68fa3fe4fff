"""Run an engine's own KV-event publisher, taken from its released wheel.

Usage: publisher.py WHEEL ENDPOINT REPLAY_ENDPOINT. Each line of input is a batch in JSON: a list of events, each
with its class under "type". Only the publisher's module is loaded, so neither torch nor a GPU is needed.
"""

import importlib
import json
import sys
from pathlib import Path
from typing import Any
from unittest import mock

FOLDERS = {"vllm": "vllm/distributed", "sglang": "sglang/srt/disaggregation"}

# What the two publishers import from the rest of their packages. None of it touches the wire.
UNUSED = [
    "vllm.config.ec_events",
    "vllm.config.kv_events",
    "vllm.logger",
    "vllm.utils.network_utils",
    "vllm.v1.core.kv_cache_utils",
    "sglang.srt.runtime_context",
    "sglang.srt.utils.network",
]


def load(wheel: Path) -> Any:
    for name in UNUSED:
        sys.modules[name] = mock.MagicMock(ExternalBlockHash=bytes | int)
    sys.path.append(str(wheel / FOLDERS[wheel.name.split("-")[0]]))
    return importlib.import_module("kv_events")


def main() -> None:
    wheel, endpoint, replay = sys.argv[1:]
    engine = load(Path(wheel))
    publisher = engine.ZmqEventPublisher(0, endpoint=endpoint, replay_endpoint=replay, topic="kv@test")
    for number, line in enumerate(sys.stdin):
        events = [getattr(engine, fields.pop("type"))(**fields) for fields in json.loads(line)]
        publisher.publish(engine.KVEventBatch(ts=float(number), events=events))
    publisher.shutdown()


if __name__ == "__main__":
    main()
