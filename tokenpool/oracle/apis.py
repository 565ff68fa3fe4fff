"""Prints what oracle.py does, for requests of the Messages and Responses APIs.

Each line of input also has "api": "messages" or "responses". The conversions, the probes of the
template and the steps of each route are vLLM's own.
"""

import asyncio
import importlib
import json
import logging
import sys
from types import SimpleNamespace
from typing import Any

import oracle
from transformers import AutoTokenizer

REAL_MODULES = (
    "vllm.entrypoints.anthropic.protocol",
    "vllm.entrypoints.anthropic.serving",
    "vllm.entrypoints.openai.responses.protocol",
    "vllm.entrypoints.openai.responses.utils",
    "vllm.renderers.online_renderer",
    "vllm.tool_parsers.utils",
)


class Parsers:
    """Stands for a tool parser, which reads the output and has no part in the prompt."""

    @staticmethod
    def get_parser(**_: Any) -> type:
        return oracle.placeholder("Parser")


class Routes:
    """The two routes of an engine that serves one model."""

    tokenizer_class: Any = AutoTokenizer

    def __init__(self, engine: oracle.Engine, folder: str, template: str | None) -> None:
        self.engine = engine
        self.anthropic = importlib.import_module("vllm.entrypoints.anthropic.serving")
        online = importlib.import_module("vllm.renderers.online_renderer")
        vars(online).update(is_mistral_tokenizer=lambda _: False, ParserManager=Parsers)
        for module in (online, self.anthropic):
            vars(module).update(extract_prompt_components=lambda _, prompt: SimpleNamespace(**prompt))

        renderer = self.load(folder)
        engine.config.max_model_len = 1 << 20
        self.online = online.OnlineRenderer(
            engine.config,
            renderer,
            request_logger=None,
            chat_template=template,
            chat_template_content_format="auto",
            enable_auto_tools=True,
        )
        self.merges_system = self.anthropic.AnthropicServingMessages._should_merge_inline_system(self.online)
        self.efforts = self.anthropic.DisabledThinkingEffortResolver(self.online)

    def load(self, folder: str) -> Any:
        """Sets the tokenizer, and returns the model's renderer."""
        self.tokenizer = self.tokenizer_class.from_pretrained(folder)
        methods = {
            "__init__": lambda _: None,
            "tokenizer": self.tokenizer,
            "render_chat_async": staticmethod(self.render),
        }
        return type("Renderer", (self.engine.hf.HfRenderer,), methods)()

    async def render(self, conversations: list[Any], params: Any, tok_params: Any, **_: Any) -> Any:
        hf, config = self.engine.hf, self.engine.config
        content_format = hf.resolve_chat_template_content_format(
            params.chat_template, params.chat_template_kwargs.get("tools"), "auto", self.tokenizer, model_config=config
        )
        conversation, _media, _uuids = self.engine.messages.parse_chat_messages(
            conversations[0], config, content_format=content_format
        )
        text = hf.safe_apply_chat_template(
            config, self.tokenizer, conversation, **params.get_apply_chat_template_kwargs()
        )
        ids = self.tokenizer.encode(text, add_special_tokens=tok_params.add_special_tokens)
        return [conversation], [{"text": text, "token_ids": ids}]

    async def messages(self, body: Any) -> Any:
        request = self.anthropic.AnthropicMessagesRequest.model_validate(body)
        chat = self.anthropic.AnthropicServingMessages.to_chat_completion_request(
            request,
            merge_inline_system=self.merges_system,
            disabled_thinking_effort=await self.efforts.resolve_for(request),
        )
        _, (prompt,) = await self.online.render_chat(chat)
        return prompt

    async def responses(self, body: Any) -> Any:
        protocol = importlib.import_module("vllm.entrypoints.openai.responses.protocol")
        result = await self.online.render_responses(protocol.ResponsesRequest.model_validate(body))
        return result.engine_input

    async def answer(self, api: str, body: str) -> dict[str, Any]:
        route = getattr(self, api)
        try:
            prompt = await route(json.loads(body))
        except Exception as error:  # noqa: BLE001 (a template may raise anything)
            return {"error": f"{type(error).__name__}: {error}"}
        return {"prompt": prompt["text"], "ids": prompt["token_ids"]}


def start_engine(more_modules: tuple[str, ...] = ()) -> oracle.Engine:
    vars(oracle).update(
        REAL_MODULES=oracle.REAL_MODULES + REAL_MODULES + more_modules,
        REPLACED_PACKAGES=oracle.REPLACED_PACKAGES + ("fastapi", "partial_json_parser"),
    )
    return oracle.Engine()


async def main() -> None:
    logging.disable(logging.CRITICAL)
    engine = start_engine()
    for line in sys.stdin:
        case = SimpleNamespace(**json.loads(line))
        routes = Routes(engine, case.folder, case.template or None)
        print(json.dumps([await routes.answer(case.api, body) for body in case.bodies]), flush=True)


if __name__ == "__main__":
    asyncio.run(main())
