"""What vLLM's executor calls in each rank."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from vllm.distributed.parallel_state import destroy_distributed_environment, init_distributed_environment
from vllm.logger import init_logger
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, ManagerConfig
from vllm.v1.outputs import EMPTY_MODEL_RUNNER_OUTPUT
from vllm.v1.worker.worker_base import CompilationTimes, WorkerBase

from opwright._transformers.parallel.ranks import ranks_of
from opwright._transformers.programs.paged import PagedDecoder, Work

from . import heartbeat, machine
from .model import text_model
from .steps import Steps

logger = init_logger("vllm.opwright")


class Worker(WorkerBase):  # type: ignore[misc]
    """To vLLM the model has one layer of full attention, and so one kind of block. It only counts them."""

    _heartbeat: heartbeat.Heartbeat | None = None

    def init_device(self) -> None:
        parallel = self.parallel_config
        self.device = torch.device("cpu")
        machine.take_cores(self.local_rank, parallel.local_world_size)
        if parallel.world_size > 1:
            seconds = parallel.distributed_timeout_seconds
            where = parallel.world_size, self.rank, self.distributed_init_method, self.local_rank
            init_distributed_environment(*where, "gloo", seconds and timedelta(seconds=seconds))
            if parallel.nnodes > 1:
                self._heartbeat = heartbeat.Heartbeat(seconds or heartbeat.TIMEOUT)

    def load_model(self, *, load_dummy_weights: bool = False) -> None:
        config, cache, told = self.model_config, self.cache_config, self.load_config.model_loader_extra_config
        key_dtype = config.dtype if told["key_dtype"] == "auto" else getattr(torch, told["key_dtype"])
        if config.dtype not in (key_dtype, torch.float32):
            raise ValueError(f"--kv-cache-dtype {told['key_dtype']} needs that --dtype, or float32")
        whole = told["recipe"].load(config.dtype, self.parallel_config.world_size)
        model, decoder = text_model(whole)
        self._decoder = PagedDecoder(decoder, config.max_model_len, key_dtype)
        self._steps = Steps(self._decoder, ranks_of(whole), config)
        if not cache.user_specified_block_size:
            cache.block_size = self._greatest(self._decoder.best_block_size())
        # vLLM counts a block's bytes by the token.
        self._token_bytes = self._greatest(
            -(-self._decoder.block_bytes(cache.block_size) // cache.block_size)
        )
        logger.info("opwright runs a %s on %d threads", type(model).__name__, torch.get_num_threads())

    def _greatest(self, own: int) -> int:
        """Among the ranks, whose shares of the heads may differ."""
        number = torch.tensor(own)
        if self.parallel_config.world_size > 1:
            dist.all_reduce(number, dist.ReduceOp.MAX)
        return int(number)

    def get_model(self) -> Any:
        return self._decoder.model

    def get_supported_tasks(self) -> tuple[str, ...]:
        return ("generate",)

    def get_supported_kv_cache_layouts(self) -> list[str]:
        return ["LBHNC"]

    def get_kv_cache_layer_configs(self) -> dict[str, Any]:
        size, manager = self.cache_config.block_size, FullAttentionManager
        spec = AttentionSpec(
            size, num_kv_heads=1, head_size=self._token_bytes, head_size_v=0, dtype=torch.uint8
        )
        return {"model.layers.0": KVCacheLayerConfig(ManagerConfig(manager, manager.Params()), spec)}

    def determine_available_memory(self) -> int:
        size = self.cache_config.block_size
        block, blocks = self._token_bytes * size, -(-self.model_config.max_model_len // size)
        # vLLM keeps one block empty.
        longest, most = ((count * blocks + 1) * block for count in (1, self.scheduler_config.max_num_seqs))
        return machine.cache_bytes(self.cache_config, self.parallel_config.local_world_size, longest, most)

    def update_max_model_len(self, max_model_len: int) -> None:
        self.model_config.max_model_len = max_model_len

    def initialize_from_config(self, kv_cache_config: Any) -> None:
        (group,) = kv_cache_config.kv_cache_groups
        self._decoder.allocate(kv_cache_config.num_blocks, group.block_size)
        logger.info("The cache takes %.2f GiB", kv_cache_config.num_blocks * group.page_size_bytes / 2**30)

    def compile_or_warm_up_model(self) -> Any:
        """A program that the operators refuse should stop the start, and not the first request."""
        self.probe_forward()
        return CompilationTimes(0.0, 0.0)

    @torch.no_grad()
    def probe_forward(self) -> None:
        """For ``/health_generate``. No request is given block 0."""
        list(self._decoder.run([Work(tokens=[0], past=0, blocks=[0], first_wanted=0)]))

    @torch.no_grad()
    def execute_model(self, scheduler_output: Any) -> Any:
        self._steps.compute(scheduler_output)
        return None if scheduler_output.total_num_scheduled_tokens else EMPTY_MODEL_RUNNER_OUTPUT

    @torch.no_grad()
    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._steps.choose(grammar_output)

    def reset_encoder_cache(self) -> None:
        """There is none."""

    def sleep(self, level: int = 1) -> None:
        logger.warning("The engine is paused, but opwright keeps its memory")

    def wake_up(self, tags: list[str] | None = None) -> None:
        """Nothing was given up."""

    def shutdown(self) -> None:
        if self._heartbeat is not None:
            self._heartbeat.stop()
        for name in ("_steps", "_decoder"):
            self.__dict__.pop(name, None)
        if self.parallel_config.world_size > 1:
            destroy_distributed_environment()
