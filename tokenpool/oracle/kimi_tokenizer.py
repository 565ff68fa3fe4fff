"""Stands in for the tokenizer class in Kimi's model folders: the tiktoken library under transformers.

WARMPATH_KIMI_DECLARATIONS may name the tool_declaration_ts.py of a Kimi K2.5 folder, to compare that too.
"""

import base64
import contextlib
import json
import os
import runpy
from pathlib import Path
from typing import Any, ClassVar

import tiktoken
from transformers import PreTrainedTokenizer

UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LEAD, CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[\p{{Han}}]+|{LEAD}{UPPER}*{LOWER}+{CONTRACTION}|{LEAD}{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class KimiTokenizer(PreTrainedTokenizer):  # type: ignore[misc]
    vocab_files_names: ClassVar = {"vocab_file": "tiktoken.model"}

    def __init__(self, vocab_file: str, **kwargs: Any) -> None:
        lines = map(str.split, Path(vocab_file).read_text().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        names = {i: f"<|reserved_token_{i}|>" for i in range(len(ranks), len(ranks) + 256)}
        names |= {i: token.content for i, token in kwargs["added_tokens_decoder"].items()}
        self.special = {name: i for i, name in names.items()}
        self.model = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=self.special)
        path = os.environ.get("WARMPATH_KIMI_DECLARATIONS")
        self.declare = runpy.run_path(path)["encode_tools_to_typescript_style"] if path else None
        super().__init__(**kwargs)

    @property
    def vocab_size(self) -> int:
        return int(self.model.n_vocab)

    def get_vocab(self) -> dict[str, int]:
        return self.special

    def _tokenize(self, text: str, **_: Any) -> list[str]:
        """Names each token by its id."""
        return [str(i) for i in self.model.encode(text, allowed_special="all")]

    def _convert_token_to_id(self, token: str) -> int:
        return self.special[token] if token in self.special else int(token)

    def apply_chat_template(self, conversation: Any, tools: Any = None, **kwargs: Any) -> Any:
        tools = json.loads(json.dumps(tools, sort_keys=True))
        if tools and self.declare:
            with contextlib.suppress(Exception):
                kwargs["tools_ts_str"] = self.declare(tools)
        return super().apply_chat_template(conversation, tools=tools, **kwargs)
