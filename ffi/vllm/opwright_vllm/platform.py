"""What vLLM asks of a kind of device."""

import os
from typing import Any

import psutil
import torch
from vllm.platforms.interface import Platform, PlatformEnum


class OpwrightPlatform(Platform):  # type: ignore[misc]
    # As a CPU it would get the threads and the kernels of vLLM's own CPU build.
    _enum = PlatformEnum.OOT
    device_name = device_type = "cpu"
    dist_backend = "gloo"
    simple_compile_backend = "eager"

    @property
    def supported_dtypes(self) -> list[torch.dtype]:
        """vLLM converts a checkpoint of f32 to the first."""
        return [torch.float32, torch.bfloat16, torch.float16]

    @classmethod
    def get_device_name(cls, device_id: int = 0) -> str:
        return "cpu"

    @classmethod
    def import_kernels(cls) -> None:
        """None of vLLM's runs."""

    @classmethod
    def is_pin_memory_available(cls) -> bool:
        return False

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        parallel = vllm_config.parallel_config
        parallel.worker_cls = "opwright_vllm.worker.Worker"
        # OpenMP's threads do not survive a fork.
        os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "spawn"
        # A step with a large model's prompt may take many minutes. The ranks notice a lost one themselves.
        os.environ.setdefault("VLLM_EXECUTE_MODEL_TIMEOUT_SECONDS", str(24 * 3600))
        if parallel.world_size == 1:
            # Then ``vllm.LLM`` spawns nothing, and a script needs no guard for ``__main__``.
            os.environ.setdefault("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
        elif parallel.nnodes == 1:
            # The ranks of one machine listen to no other.
            os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
        elif "GLOO_SOCKET_IFNAME" not in os.environ:
            os.environ["GLOO_SOCKET_IFNAME"] = _interface()

    @classmethod
    def validate_request(cls, processed_inputs: Any, params: Any) -> None:
        from vllm.exceptions import VLLMValidationError

        for name in ("prompt_logprob_token_ids", "thinking_token_budget"):
            if getattr(params, name, None) is not None:
                raise VLLMValidationError(f"opwright does not support {name}", parameter=name)


def _interface() -> str:
    """That of vLLM's own address. gloo would take the host's name, which is often the loopback's."""
    from vllm.utils.network_utils import get_ip

    own = get_ip()
    for name, addresses in psutil.net_if_addrs().items():
        if any(one.address == own for one in addresses):
            return str(name)
    raise ValueError(f"no network interface has the address {own}; set VLLM_HOST_IP to this machine's")
