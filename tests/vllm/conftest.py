"""The suite ``vllm`` runs these in an environment where the plug-in is installed."""

import os
from contextlib import contextmanager

import pytest
from serving.servers import PRIVATE

os.environ.update(PRIVATE)


@pytest.fixture
def engine():
    """Makes a ``vllm.LLM`` with a small cache, and frees that afterwards."""
    from vllm import LLM

    @contextmanager
    def make(model, **options):
        llm = LLM(str(model), **{"kv_cache_memory_bytes": 1 << 26} | options)
        try:
            yield llm
        finally:
            llm.llm_engine.engine_core.shutdown()

    return make
