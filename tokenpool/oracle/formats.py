"""Like oracle.py, for the models whose prompts vLLM renders in code and not from a template.

Each line of input also has "format", which is vLLM's name for the renderer.
"""

import importlib
import json
import logging
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

# Imported before the placeholders, which would otherwise stand in for it.
import openai_harmony
import oracle
from kimi_tokenizer import KimiTokenizer

Render = Callable[[str], dict[str, Any]]

REAL_MODULES = (
    "vllm.entrypoints.openai.parser.harmony_utils",
    "vllm.entrypoints.openai.responses.harmony",
    "vllm.entrypoints.openai.responses.protocol",
    "vllm.entrypoints.openai.responses.utils",
    "vllm.renderers.deepseek_v",
    "vllm.renderers.online_renderer",
    "vllm.tokenizers.deepseek_v",
    "vllm.tokenizers.hf",
    "vllm.tool_parsers.utils",
)


def deepseek(engine: oracle.Engine, case: SimpleNamespace) -> Render:
    name = {"deepseek_v32": "DeepseekV32", "deepseek_v4": "DeepseekV4"}[case.format]
    module: Any = importlib.import_module(f"vllm.renderers.{case.format}")
    module.parse_dec_only_prompt = lambda text: {"prompt": text}
    tokenizer = getattr(module, f"{name}Tokenizer").from_pretrained(case.folder)
    # The constructor needs a whole engine, and rendering needs only these two.
    renderer = object.__new__(getattr(module, f"{name}Renderer"))
    renderer.tokenizer, renderer.model_config = tokenizer, engine.config
    renderer.get_tokenizer = lambda: tokenizer

    def render(body: str) -> dict[str, Any]:
        request = engine.protocol.ChatCompletionRequest.model_validate(json.loads(body))
        tools = None if request.tools is None else [tool.model_dump() for tool in request.tools]
        defaults = engine.params.merge_kwargs(None, {"tools": tools, "tokenize": False})
        params = request.build_chat_params(None, "auto").with_defaults(defaults)
        prompt = renderer.render_messages(request.messages, params)[1]["prompt"]
        return {"prompt": prompt, "ids": tokenizer.encode(prompt, add_special_tokens=request.add_special_tokens)}

    return render


def harmony(engine: oracle.Engine, case: SimpleNamespace) -> Render:
    """The ids come from the vocabulary inside the harmony library, as in vLLM, and not from the folder."""
    online: Any = importlib.import_module("vllm.renderers.online_renderer")
    online.TokensPrompt, online.tokens_input = dict, lambda ids, **_: {"ids": ids}
    renderer = object.__new__(online.OnlineRenderer)
    renderer.renderer, renderer.reasoning_effort_map = None, {}
    renderer.supports_browsing = renderer.supports_code_interpreter = False
    encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")

    def render(body: str) -> dict[str, Any]:
        request = engine.protocol.ChatCompletionRequest.model_validate(json.loads(body))
        # vLLM does this in its Mistral module, which needs that maker's package.
        for message in request.messages:
            if message["role"] == "assistant":
                message["tool_calls"] = list(message.get("tool_calls") or [])
        _, (prompt,) = renderer._make_request_with_harmony(request, request.tools is not None)
        return {"prompt": encoding.decode(prompt["ids"]), "ids": prompt["ids"]}

    return render


def kimi(engine: oracle.Engine, case: SimpleNamespace) -> Render:
    tokenizer = KimiTokenizer.from_pretrained(case.folder)
    return lambda body: engine.chat(tokenizer, None, body)


FORMATS = {"deepseek_v32": deepseek, "deepseek_v4": deepseek, "harmony": harmony, "kimi": kimi}


def attempt(render: Render, body: str) -> dict[str, Any]:
    try:
        return render(body)
    except Exception as error:  # noqa: BLE001 (a renderer may raise anything)
        return {"error": f"{type(error).__name__}: {error}"}


def main() -> None:
    logging.disable(logging.CRITICAL)
    vars(oracle)["REAL_MODULES"] += REAL_MODULES
    vars(oracle)["REPLACED_PACKAGES"] += ("fastapi", "partial_json_parser")
    engine = oracle.Engine()
    for line in sys.stdin:
        case = SimpleNamespace(**json.loads(line))
        render = FORMATS[case.format](engine, case)
        print(json.dumps([attempt(render, body) for body in case.bodies]), flush=True)


if __name__ == "__main__":
    main()
