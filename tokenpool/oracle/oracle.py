"""Prints the prompts and token ids that vLLM and transformers compute for chat requests.

Each line of input is a JSON object: "folder" (a model folder), "template" (optional) and
"bodies" (request bodies, as strings). Each line of output is a list with one object for each
body: "prompt" and "ids", or "error".

The request model, the message parser and the template code are vLLM's own. Everything that needs
a GPU stack is replaced by placeholders, so the wheel works without its dependencies.
"""

import importlib
import importlib.abc
import importlib.machinery
import json
import logging
import sys
from collections.abc import Sequence
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest.mock import MagicMock

# transformers looks for torch when it is imported, so that must come before the placeholders.
from transformers import AutoTokenizer, PreTrainedTokenizerFast  # noqa: F401

REAL_MODULES = (
    "vllm.entrypoints.generate.base.protocol",
    "vllm.entrypoints.openai.chat_completion.protocol",
    "vllm.entrypoints.serve.engine.protocol",
    "vllm.envs",
    "vllm.exceptions",
    "vllm.renderers.chat_utils",
    "vllm.renderers.hf",
    "vllm.renderers.params",
    "vllm.utils.func_utils",
)
REPLACED_PACKAGES = ("vllm", "torch", "PIL", "openai_harmony")


class PlaceholderType(type):
    def __getattr__(cls, name: str) -> Any:
        if name.startswith(("_", "model_")):
            raise AttributeError(name)
        return placeholder(name)


class Placeholder(metaclass=PlaceholderType):
    """Serves as a base class, an annotation that no value matches, or a function."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __init_subclass__(cls, **kwargs: Any) -> None:
        pass

    def __class_getitem__(cls, item: Any) -> Any:
        return cls

    def __getattr__(self, name: str) -> Any:
        return getattr(type(self), name)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> dict[str, Any]:
        return {"type": "is-instance", "cls": cls}


def placeholder(name: str) -> type:
    return PlaceholderType(name, (Placeholder,), {})


class PlaceholderModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return placeholder(name)


class PlaceholderFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name.startswith(REAL_MODULES) or name.partition(".")[0] not in REPLACED_PACKAGES:
            return None
        spec = importlib.machinery.ModuleSpec(name, self, is_package=True)
        if real := importlib.machinery.PathFinder.find_spec(name, path):
            spec.submodule_search_locations = real.submodule_search_locations or []
        return spec

    def create_module(self, spec: importlib.machinery.ModuleSpec) -> ModuleType:
        return PlaceholderModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        pass


class Engine:
    """The steps of vLLM's chat route, from the body to the ids."""

    def __init__(self) -> None:
        sys.meta_path.insert(0, PlaceholderFinder())
        self.params = importlib.import_module("vllm.renderers.params")
        public = {name: value for name, value in vars(self.params).items() if name[0] != "_"}
        vars(sys.modules["vllm.renderers"]).update(public)
        self.messages = importlib.import_module("vllm.renderers.chat_utils")
        self.hf = importlib.import_module("vllm.renderers.hf")
        self.protocol = importlib.import_module("vllm.entrypoints.openai.chat_completion.protocol")
        for name in ("get_chat_template_override_path", "_try_get_processor_chat_template"):
            setattr(self.hf, name, lambda *_, **__: None)
        self.config = MagicMock(multimodal_config=None, enable_prompt_embeds=False)

    def chat(self, tokenizer: Any, template: str | None, body: str) -> dict[str, Any]:
        request = self.protocol.ChatCompletionRequest.model_validate(json.loads(body))
        tools = None if request.tools is None else [tool.model_dump() for tool in request.tools]
        defaults = self.params.merge_kwargs(None, {"tools": tools, "tokenize": False})
        params = request.build_chat_params(template, "auto").with_defaults(defaults)
        content_format = self.hf.resolve_chat_template_content_format(
            template, tools, "auto", tokenizer, model_config=self.config
        )
        conversation, _, _ = self.messages.parse_chat_messages(
            request.messages, self.config, content_format=content_format
        )
        prompt = self.hf.safe_apply_chat_template(
            self.config, tokenizer, conversation, **params.get_apply_chat_template_kwargs()
        )
        ids = tokenizer.encode(prompt, add_special_tokens=request.add_special_tokens)
        return {"prompt": prompt, "ids": ids}

    def answer(self, case: SimpleNamespace) -> list[dict[str, Any]]:
        tokenizer = AutoTokenizer.from_pretrained(case.folder)
        answers = []
        for body in case.bodies:
            try:
                answers.append(self.chat(tokenizer, case.template or None, body))
            except Exception as error:  # noqa: BLE001 (a template may raise anything)
                answers.append({"error": f"{type(error).__name__}: {error}"})
        return answers


def main() -> None:
    logging.disable(logging.CRITICAL)
    engine = Engine()
    for line in sys.stdin:
        print(json.dumps(engine.answer(SimpleNamespace(**json.loads(line)))), flush=True)


if __name__ == "__main__":
    main()
