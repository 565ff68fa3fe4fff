"""Prints what oracle.py and apis.py do, for the models whose prompts are made in code.

Each line of input has "format", which is one of FORMATS, and "api": "chat", "messages" or "responses".
"""

import asyncio
import collections
import functools
import importlib
import json
import logging
import os
import sys
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import apis

# Imported before the placeholders, which would otherwise stand in for it.
import openai_harmony
import oracle
from kimi_tokenizer import KimiTokenizer

REAL_MODULES = (
    "vllm.entrypoints.openai.parser.harmony_utils",
    "vllm.entrypoints.openai.responses.harmony",
    "vllm.renderers.deepseek_v",
    "vllm.tokenizers.deepseek_v",
    "vllm.tokenizers.hf",
)

Components = collections.namedtuple("Components", "text token_ids embeds")


class Routes(apis.Routes):
    """Adds the chat route."""

    async def chat(self, body: Any) -> Any:
        _, (prompt,) = await self.online.render_chat(self.engine.protocol.ChatCompletionRequest.model_validate(body))
        return prompt


class DeepSeek(Routes):
    def __init__(self, name: str, engine: oracle.Engine, folder: str) -> None:
        self.name = name
        super().__init__(engine, folder, None)

    def load(self, folder: str) -> Any:
        module: Any = importlib.import_module(f"vllm.renderers.deepseek_{self.name.lower()}")
        module.parse_dec_only_prompt = lambda prompt: {"prompt" if isinstance(prompt, str) else "token_ids": prompt}
        vars(self.anthropic).update(
            parse_dec_only_prompt=lambda prompt: prompt,
            extract_prompt_components=lambda _, prompt: Components(prompt.get("prompt"), prompt.get("token_ids"), None),
        )
        self.tokenizer = getattr(module, f"Deepseek{self.name}Tokenizer").from_pretrained(folder)
        # The constructor needs a whole engine, and rendering needs only these.
        self.renderer = object.__new__(getattr(module, f"Deepseek{self.name}Renderer"))
        vars(self.renderer).update(
            tokenizer=self.tokenizer,
            get_tokenizer=lambda: self.tokenizer,
            model_config=self.engine.config,
            render_chat_async=self.render,
        )
        return self.renderer

    async def render(self, conversations: list[Any], params: Any, tok_params: Any, **_: Any) -> Any:
        conversation, prompt = self.renderer.render_messages(conversations[0], params)
        ids = self.tokenizer.encode(prompt["prompt"], add_special_tokens=tok_params.add_special_tokens)
        return [conversation], [{"text": prompt["prompt"], "token_ids": ids}]


class Harmony(Routes):
    """The ids come from the vocabulary inside the harmony library, as in vLLM, and not from the folder."""

    def __init__(self, engine: oracle.Engine, folder: str) -> None:
        os.environ["VLLM_SYSTEM_START_DATE"] = "2030-05-01"
        super().__init__(engine, folder, Path(folder, "chat_template.jinja").read_text())
        self.online.use_harmony, self.online.parser = True, None
        decode = openai_harmony.load_harmony_encoding("HarmonyGptOss").decode
        vars(sys.modules["vllm.renderers.online_renderer"]).update(
            TokensPrompt=dict,
            create_error_response=self.refuse,
            tokens_input=lambda ids, **_: {"text": decode(ids), "token_ids": ids},
            _mt=SimpleNamespace(maybe_serialize_tool_calls=self.list_tool_calls),
        )

    def load(self, folder: str) -> Any:
        self.tokenizer_class = SimpleNamespace(from_pretrained=lambda _: oracle.placeholder("Tokenizer")())
        return super().load(folder)

    @staticmethod
    def refuse(message: Any, *_: Any) -> None:
        raise ValueError(message)

    @staticmethod
    def list_tool_calls(request: Any) -> None:
        """vLLM does this in its Mistral module, which needs that maker's package."""
        for message in request.messages:
            if message["role"] == "assistant":
                message["tool_calls"] = list(message.get("tool_calls") or [])


class Kimi(Routes):
    tokenizer_class = KimiTokenizer


FORMATS: dict[str, Any] = {
    "deepseek_v32": functools.partial(DeepSeek, "V32"),
    "deepseek_v4": functools.partial(DeepSeek, "V4"),
    "harmony": Harmony,
    "kimi": functools.partial(Kimi, template=None),
}


async def main() -> None:
    logging.disable(logging.CRITICAL)
    engine = apis.start_engine(REAL_MODULES)
    routes_of = functools.lru_cache(1)(lambda name, folder: FORMATS[name](engine, folder))
    for line in sys.stdin:
        case = SimpleNamespace(**json.loads(line))
        routes = routes_of(case.format, case.folder)
        print(json.dumps([await routes.answer(case.api, body) for body in case.bodies]), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
