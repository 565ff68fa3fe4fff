"""The echo device's worker, which stands in for the model.

If the prompt holds text between « and », the answer is the last such text, less the start of it that the prompt ends
with. Otherwise the answer counts "1, 2, 3, " until the request's limit.
An embedding is the prompt's first token ids. A step takes ECHO_STEP_SECONDS, and ECHO_TOKEN_SECONDS for each token
that it computes.

With vLLM's NIXL connector, the worker stands in for the transfer too. A prefill engine leaves the prompt in
the folder ECHO_TRANSFERS. A decode engine takes it from there and answers that prompt, whatever its request said,
as a model would continue from the cache that it was given.
"""

import json
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec
from vllm.v1.outputs import KVConnectorOutput, ModelRunnerOutput
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

STEP_SECONDS = float(os.environ.get("ECHO_STEP_SECONDS", "0.005"))
TOKEN_SECONDS = float(os.environ.get("ECHO_TOKEN_SECONDS", "0"))
EMBEDDING_SIZE = 4


@dataclass
class Script:
    prompt: list[int]
    answer: list[int]


class EchoWorker(WorkerBase):  # type: ignore[misc]
    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        self.tokenizer = Tokenizer.from_file(f"{self.model_config.model}/tokenizer.json")
        self.counting: list[int] = self.tokenizer.encode("".join(f"{n}, " for n in range(1, 1000))).ids
        self.scripts: dict[str, Script] = {}
        self.received: dict[str, list[int]] = {}
        self.pooling = self.model_config.runner_type == "pooling"

    def script(self, request: str, prompt: list[int]) -> Script:
        quoted = re.findall("«([^«»]*)»", self.tokenizer.decode(self.received.pop(request, prompt)))
        if not quoted:
            return Script(prompt, self.counting)
        answer = [*self.tokenizer.encode(quoted[-1]).ids, self.model_config.hf_config.eos_token_id]
        given = max(n for n in range(len(answer)) if list(prompt[len(prompt) - n :]) == answer[:n])
        return Script(prompt, answer[given:] + answer[:given])

    def transfer(self, metadata: Any) -> Any:
        """Does what the connector's scheduler half asks of its worker half."""
        folder = Path(os.environ["ECHO_TRANSFERS"])
        output = KVConnectorOutput(finished_sending=set(metadata.reqs_to_send), finished_recving=set())
        for request, wanted in metadata.reqs_to_recv.items():
            file = folder / wanted.remote.request_id
            if wanted.awaiting_kvs:
                output.finished_recving.add(request)
                if file.exists():
                    self.received[request] = json.loads(file.read_text())
                else:
                    output.failed_recving.add(request)
            file.unlink(missing_ok=True)
        return output

    def execute_model(self, scheduler_output: Any) -> Any:
        step = scheduler_output
        connector = step.kv_connector_metadata
        for finished in step.finished_req_ids:
            self.scripts.pop(finished, None)
        computed = dict(zip(step.scheduled_cached_reqs.req_ids, step.scheduled_cached_reqs.num_computed_tokens))
        for new in step.scheduled_new_reqs:
            self.scripts[new.req_id] = self.script(new.req_id, new.prompt_token_ids)
            if connector and new.req_id in connector.reqs_in_batch:
                Path(os.environ["ECHO_TRANSFERS"], new.req_id).write_text(json.dumps(list(new.prompt_token_ids)))
            computed[new.req_id] = new.num_computed_tokens

        output = ModelRunnerOutput(req_ids=list(step.num_scheduled_tokens), pooler_output=[] if self.pooling else None)
        for request, scheduled in step.num_scheduled_tokens.items():
            script = self.scripts[request]
            # Negative while a chunked prefill is unfinished.
            position = computed[request] + scheduled - len(script.prompt)
            if self.pooling:
                embedding = torch.tensor(script.prompt[:EMBEDDING_SIZE], dtype=torch.float32)
                output.pooler_output.append(embedding if position >= 0 else None)
            else:
                output.sampled_token_ids.append([script.answer[position % len(script.answer)]] if position >= 0 else [])
        if connector:
            output.kv_connector_output = self.transfer(connector)
        time.sleep(STEP_SECONDS + TOKEN_SECONDS * step.total_num_scheduled_tokens)
        self.output = output
        return None if step.has_structured_output_requests else output

    def sample_tokens(self, grammar_output: Any) -> Any:
        """Replaces a token that a grammar forbids with the first that it allows."""
        if grammar_output is not None:
            for request, mask in zip(grammar_output.structured_output_request_ids, grammar_output.grammar_bitmask):
                tokens = self.output.sampled_token_ids[self.output.req_ids.index(request)]
                allowed = int.from_bytes(mask.tobytes(), "little")
                if tokens and not allowed >> tokens[0] & 1:
                    tokens[0] = (allowed & -allowed).bit_length() - 1
        return self.output

    def get_supported_tasks(self) -> tuple[str, ...]:
        if self.model_config.is_encoder_decoder:
            return ("transcription",)
        return ("embed",) if self.pooling else ("generate",)

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        spec = AttentionSpec(
            block_size=self.cache_config.block_size, num_kv_heads=1, head_size=64, dtype=torch.bfloat16
        )
        return {"model.layers.0.self_attn.attn": FullAttentionManager.layer_config(spec)}

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def determine_available_memory(self) -> int:
        """Nothing is allocated. Tests size the cache with --num-gpu-blocks-override."""
        return 1 << 30

    def compile_or_warm_up_model(self) -> Any:
        return CompilationTimes(language_model=0, encoder=0)

    def add_lora(self, lora_request: Any) -> bool:
        return True

    def init_device(self) -> None:
        """There is none."""

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        """The scheduler does the cache's bookkeeping, and the blocks have no contents."""

    def reset_encoder_cache(self) -> None:
        """There is none."""

    def get_kv_connector_handshake_metadata(self) -> None:
        """Engines meet in a folder, and have no memory to describe to each other."""

    def synchronize_device(self) -> None:
        """There is none."""

    def sleep(self, level: int) -> None:
        """There is no memory to give back."""

    def wake_up(self, tags: list[str] | None) -> None:
        """There is no memory to take."""
