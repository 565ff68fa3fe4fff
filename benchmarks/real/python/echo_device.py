"""A vLLM hardware plugin for a device that computes nothing.

vLLM's released wheel has kernels only for GPUs. With this plugin everything above the forward pass
still runs as released: the API server, rendering, the scheduler, the prefix cache, KV events and metrics.
"""

from typing import Any

from vllm.platforms import Platform, PlatformEnum


def register() -> str:
    return "echo_device.EchoPlatform"


class EchoPlatform(Platform):  # type: ignore[misc]
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dispatch_key = "CPU"
    dist_backend = "gloo"
    device_control_env_var = "ECHO_VISIBLE_DEVICES"

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        vllm_config.parallel_config.worker_cls = "echo_worker.EchoWorker"

    @classmethod
    def update_block_size_for_backend(cls, vllm_config: Any) -> None:
        """Keeps vLLM's default."""

    @classmethod
    def import_kernels(cls) -> None:
        """There are none."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False
