"""A vLLM hardware plugin for a device that computes nothing.

vLLM's released wheel has kernels only for GPUs. With this plugin everything above the forward pass
still runs as released: the API server, rendering, the scheduler, the prefix cache, KV events and metrics.
"""

import importlib
import socket
from typing import Any

from vllm.platforms import Platform, PlatformEnum


def register() -> str:
    return "echo_device.EchoPlatform"


def keep_stores_on_loopback() -> None:
    """Data-parallel ranks meet at a PyTorch store, which listens on every interface unless given a socket."""
    utils: Any = importlib.import_module("vllm.distributed.utils")
    create = utils.create_tcp_store

    def create_on_loopback(host: str, port: int, listen_socket: socket.socket | None = None, **options: Any) -> Any:
        if listen_socket is None and options.get("is_master"):
            listen_socket = socket.create_server(("127.0.0.1", port))
            port = listen_socket.getsockname()[1]
        return create(host, port, listen_socket=listen_socket, **options)

    utils.create_tcp_store = create_on_loopback


class EchoPlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_control_env_var = "ECHO_VISIBLE_DEVICES"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "echo_worker.EchoWorker"
        keep_stores_on_loopback()

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Keeps vLLM's default."""

    @classmethod
    def import_kernels(cls) -> None:
        """There are none."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False
