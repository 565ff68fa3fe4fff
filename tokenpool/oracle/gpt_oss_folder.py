"""Writes a folder like gpt-oss's: the vocabulary inside the harmony library, converted by transformers."""

import sys
from pathlib import Path
from typing import Any

import openai_harmony
from transformers.convert_slow_tokenizer import TikTokenConverter

ORDINARY_TOKENS = 199_998
SPECIAL_TOKENS = 21
UPPER, LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
PATTERN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{UPPER}*{LOWER}+{CONTRACTION}|[^\r\n\p{{L}}\p{{N}}]?{UPPER}+{LOWER}*{CONTRACTION}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def main(folder: Path) -> None:
    encoding = openai_harmony.load_harmony_encoding("HarmonyGptOss")
    ranks = {bytes(encoding._inner.decode_bytes([rank])): rank for rank in range(ORDINARY_TOKENS)}
    special = [encoding.decode([ORDINARY_TOKENS + i]) for i in range(SPECIAL_TOKENS)]
    converter: Any = TikTokenConverter(pattern=PATTERN, extra_special_tokens=special)
    converter.load_tiktoken_bpe = lambda _: ranks
    folder.mkdir(exist_ok=True)
    converter.converted().save(str(folder / "tokenizer.json"), pretty=False)
    (folder / "config.json").write_text('{"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss"}')


if __name__ == "__main__":
    main(Path(sys.argv[1]))
