"""Converts a SmolLM2 folder from Hugging Face to GGUF: convert.py FOLDER OUTPUT."""

import json
import struct
import sys
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray


def weights(path: Path) -> Iterator[tuple[str, NDArray[np.float32]]]:
    """Reads a safetensors file of bfloat16, for which numpy has no type."""
    data = path.read_bytes()
    (header_bytes,) = struct.unpack_from("<Q", data)
    for name, entry in json.loads(data[8 : 8 + header_bytes]).items():
        if name == "__metadata__":
            continue
        if entry["dtype"] != "BF16":
            sys.exit(f"{path}: {name} is {entry['dtype']}, and only BF16 is read")
        start, end = entry["data_offsets"]
        halves = np.frombuffer(data, "<u2", (end - start) // 2, 8 + header_bytes + start)
        yield name, (halves.astype(np.uint32) << 16).view(np.float32).reshape(entry["shape"])


def interleave(matrix: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorders rows for llama.cpp, which rotates neighbours where Transformers rotates halves."""
    rows = np.arange(len(matrix))
    within = rows % head_size
    return matrix[rows - within + within // 2 + within % 2 * (head_size // 2)]


def add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    ids: dict[str, int] = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.__getitem__)
    special = {token["content"] for token in tokenizer["added_tokens"]}
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType.CONTROL if t in special else gguf.TokenType.NORMAL for t in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in tokenizer["model"]["merges"]])
    writer.add_bos_token_id(ids[settings["bos_token"]])
    writer.add_eos_token_id(ids[settings["eos_token"]])
    writer.add_add_bos_token(False)
    writer.add_chat_template(settings["chat_template"])


def convert(folder: Path, output: Path) -> None:
    config = json.loads((folder / "config.json").read_text())
    head_size = config["hidden_size"] // config["num_attention_heads"]
    writer = gguf.GGUFWriter(output, "llama")
    writer.add_name(folder.name)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(head_size)
    add_tokenizer(writer, folder)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    eight_bits = gguf.GGMLQuantizationType.Q8_0
    for source, tensor in weights(folder / "model.safetensors"):
        name = names.get_name(source, try_suffixes=(".weight",))
        if name is None:
            sys.exit(f"{folder}: {source} is not a Llama tensor")
        if source.endswith(("q_proj.weight", "k_proj.weight")):
            tensor = interleave(tensor, head_size)
        if tensor.ndim == 1:
            writer.add_tensor(name, tensor)
        else:
            writer.add_tensor(name, gguf.quantize(tensor, eight_bits), raw_dtype=eight_bits)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


if __name__ == "__main__":
    convert(Path(sys.argv[1]), Path(sys.argv[2]))
