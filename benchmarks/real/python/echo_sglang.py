"""Runs SGLang's released server with a scripted forward pass. The arguments are those of `sglang serve`.

The HTTP server, tokenizer manager, data-parallel controller, scheduler, radix cache and metrics run as released.

If the prompt holds text between « and », the answer is the last such text, with ADAPTER and RANK replaced by those
that the scheduler runs it with, and less the start of it that the prompt ends with. Otherwise the answer counts
"1, 2, 3, " until the request's limit.
With FAIL in the prompt, the scheduler aborts the request after a few tokens, as it does when it runs out of memory.
"""

import importlib
import multiprocessing
import os
import pkgutil
import re
import socket
import sys
import time
from http import HTTPStatus
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

STEP_SECONDS = 0.02
TOKENS_BEFORE_FAILURE = 20


class AbsentKernels:
    """Lets the GPU kernels' packages be imported, with the stand-in that SGLang uses for them on macOS."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        loader: Any = self
        return ModuleSpec(name, loader, is_package=True) if name.split(".")[0] in ("triton", "sgl_kernel") else None

    def create_module(self, spec: ModuleSpec) -> Any:
        return importlib.import_module("sglang._platform_stubs")._MockModule(spec.name)

    def exec_module(self, module: ModuleType) -> None:
        stubs = importlib.import_module("sglang._platform_stubs")
        if module.__name__ == "triton":
            vars(module).update(
                __version__="3.0.0", Config=stubs._Config, cdiv=stubs._cdiv, next_power_of_2=stubs._next_power_of_2
            )


def forward(worker: Any, batch: Any, **options: Any) -> Any:
    from sglang.srt.layers.logits_processor import LogitsProcessorOutput
    from sglang.srt.managers.schedule_batch import FINISH_ABORT
    from sglang.srt.managers.utils import GenerationBatchResult

    tokens = []
    for request in batch.reqs:
        if not hasattr(request, "script"):
            request.script = script(worker, request)
            request.fails = "FAIL" in worker.tokenizer.decode(list(request.origin_input_ids))
        position = len(request.output_ids)
        tokens.append(request.script[position % len(request.script)])
        if request.fails and position == TOKENS_BEFORE_FAILURE:
            request.to_finish = FINISH_ABORT("Scripted failure.", HTTPStatus.INTERNAL_SERVER_ERROR)
    time.sleep(STEP_SECONDS)
    return GenerationBatchResult(
        logits_output=LogitsProcessorOutput(next_token_logits=None), next_token_ids=torch.tensor(tokens)
    )


def script(worker: Any, request: Any) -> list[int]:
    from sglang.srt.runtime_context import get_parallel

    quoted = re.findall("«([^«»]*)»", worker.tokenizer.decode(list(request.origin_input_ids)))
    if not quoted:
        return list(worker.tokenizer.encode("".join(f"{n}, " for n in range(1, 100))))
    adapter = worker.model_runner.lora_manager.lora_refs[request.lora_id].lora_name if request.lora_id else "none"
    answer = quoted[-1].replace("ADAPTER", adapter).replace("RANK", str(get_parallel().dp_rank))
    prompt, tokens = list(request.origin_input_ids), [*worker.tokenizer.encode(answer), worker.tokenizer.eos_token_id]
    given = max(n for n in range(len(tokens)) if prompt[len(prompt) - n :] == tokens[:n])
    return tokens[given:] + tokens[:given]


def keep_stores_on_loopback() -> None:
    """Each scheduler opens a PyTorch store, which listens on every interface unless given a socket."""
    rendezvous: Any = sys.modules["torch.distributed.rendezvous"]
    store = rendezvous.TCPStore

    def store_on_loopback(**options: Any) -> Any:
        listener = socket.create_server(("127.0.0.1", options["port"]))
        return store(master_listen_fd=listener.detach(), **options)

    rendezvous.TCPStore = store_on_loopback


def main() -> None:
    # PyTorch must have found Triton absent before it seems present.
    importlib.import_module("torch._dynamo")
    importlib.import_module("sglang")
    sys.meta_path.append(AbsentKernels())
    keep_stores_on_loopback()

    # Forked children keep these changes, and don't each import everything again.
    multiprocessing.set_start_method("fork")
    vars(multiprocessing)["set_start_method"] = lambda method, force=False: None

    models = importlib.import_module("sglang").__path__[0] + "/srt/models"
    others = [module.name for module in pkgutil.iter_modules([models]) if module.name != "llama"]
    os.environ["SGLANG_DISABLED_MODEL_ARCHS"] = ",".join(others)

    from sglang.launch_server import run_server
    from sglang.srt.lora.lora_manager import LoRAManager
    from sglang.srt.managers.tp_worker import TpModelWorker
    from sglang.srt.server_args import prepare_server_args

    TpModelWorker.forward_batch_generation = forward
    # It hands adapters' weights to the layers, in memory that only a GPU's driver can pin.
    LoRAManager.update_lora_info = lambda manager: None
    run_server(prepare_server_args(sys.argv[1:]))


if __name__ == "__main__":
    main()
