"""ggml's CPU back end through ctypes."""

import ctypes
import itertools
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

import torch
from gguf import GGMLQuantizationType
from gguf.quants import quant_shape_from_byte_shape, quant_shape_to_byte_shape

Format = GGMLQuantizationType
TYPES = {torch.float32: 0, torch.float16: 1, torch.int32: 26, torch.bfloat16: 30}
#: For each of our modes, ggml's nearest type.
QUANTS = {"int8": Format.Q8_0, "w8a8": Format.Q8_0, "int4": Format.Q4_0, "w4a8": Format.Q4_0}
#: The names of buffer types.
PLAIN = "CPU"
REPACKED = "CPU_REPACK"
AMX = "AMX"
Node = int
IGNORE = ctypes.CFUNCTYPE(None, c_int, c_void_p, c_void_p)(lambda *_: None)


class InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", c_bool))


class ComputePlan(ctypes.Structure):
    _fields_ = (
        ("work_size", c_size_t),
        ("work_data", c_void_p),
        ("n_threads", c_int),
        ("threadpool", c_void_p),
        ("abort_callback", c_void_p),
        ("abort_callback_data", c_void_p),
        ("use_ref", c_bool),
    )


class TensorHead(ctypes.Structure):
    """`ggml_tensor` as far as it is used."""

    _fields_ = (
        ("type", c_int),
        ("buffer", c_void_p),
        ("extents", c_int64 * 4),
        ("strides", c_size_t * 4),
        ("op", c_int),
        ("op_params", c_int * 16),
        ("flags", c_int),
        ("sources", c_void_p * 10),
        ("view_source", c_void_p),
        ("view_offset", c_size_t),
        ("data", c_void_p),
        ("name", ctypes.c_char * 64),
        ("extra", c_void_p),
    )


def available() -> bool:
    return bool(os.environ.get("GGML_LIB"))


@cache
def library() -> ctypes.CDLL:
    loaded = ctypes.CDLL(str(Path(os.environ["GGML_LIB"], "libggml-cpu.so")))
    loaded.ggml_log_set(IGNORE, None)
    loaded.ggml_cpu_init()
    return loaded


def call(name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
    function = library()[f"ggml_{name}"]
    function.restype = returns
    kinds: dict[type, Any] = {int: c_int64, float: c_float}
    return function(*(kinds[type(a)](a) if type(a) in kinds else a for a in arguments))


@cache
def thread_pool(threads: int) -> Any:
    """It lasts, as llama.cpp's does. A graph without one makes its own at every call."""
    parameters = ctypes.create_string_buffer(4096)
    call("threadpool_params_init", parameters, threads)
    return call("threadpool_new", parameters)


def device() -> Any:
    return call("backend_reg_dev_get", call("backend_cpu_reg"), 0)


@cache
def buffer_types() -> dict[str, int]:
    """By name, where this build can keep a weight: as it is, or in a layout of its own."""
    function = call(
        "backend_reg_get_proc_address", call("backend_cpu_reg"), b"ggml_backend_dev_get_extra_bufts"
    )
    extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(function)(device())
    return {
        call("backend_buft_name", kind, returns=ctypes.c_char_p).decode(): kind
        for kind in (call("backend_cpu_buffer_type"), *itertools.takewhile(bool, extras))
    }


def quantise(weight: torch.Tensor, kind: Format) -> torch.Tensor:
    """The blocks of a matrix or of a stack of them, as a GGUF file holds them."""
    blocks = torch.empty(quant_shape_to_byte_shape(weight.shape, kind), dtype=torch.uint8)
    importance = torch.ones(weight.shape[-1])
    # These formats are made for an importance matrix, and some cannot do without one.
    needed = importance.data_ptr() if kind.name.startswith(("IQ1", "IQ2")) else None
    matrices = weight.view(-1, *weight.shape[-2:])
    for matrix, to in zip(matrices, blocks.view(len(matrices), -1), strict=True):
        floats = matrix.float()
        call("quantize_chunk", kind.value, floats.data_ptr(), to.data_ptr(), 0, *matrix.shape, needed)
    return blocks


def address(node: Node) -> int:
    data: int = TensorHead.from_address(node).data
    return data


class Graph:
    """Collects nodes; once `finish` has named the result, calling it computes that."""

    def __init__(self, weights: "Graph | None" = None) -> None:
        """It keeps alive another graph, whose nodes it may then use."""
        self.weights = weights
        self.memory = [torch.empty(1 << 20, dtype=torch.uint8)]
        self.context = call("init", InitParams(1 << 20, self.memory[0].data_ptr(), True))

    def tensor(self, kind: int, shape: Sequence[int]) -> Node:
        """A node with no memory yet."""
        return self.op("new_tensor", kind, len(shape), (c_int64 * len(shape))(*reversed(shape)))

    def weight(self, blocks: torch.Tensor, kind: Format, buffer_type: str) -> Node | None:
        """A copy of the blocks in such a buffer, unless ggml could not multiply by them there."""
        shape = quant_shape_from_byte_shape(blocks.shape, kind)
        node = self.tensor(kind.value, shape)
        size = call("backend_buft_get_alloc_size", buffer_types()[buffer_type], node)
        buffer = call("backend_buft_alloc_buffer", buffer_types()[buffer_type], size)
        weakref.finalize(self, call, "backend_buffer_free", buffer)
        call("backend_tensor_alloc", buffer, node, call("backend_buffer_get_base", buffer))

        row = self.tensor(TYPES[torch.float32], [shape[-1]])
        if len(shape) == 2:
            product = self.op("mul_mat", node, row)
        else:
            product = self.op("mul_mat_id", node, row, self.tensor(TYPES[torch.int32], [1]))
        if not call("backend_dev_supports_op", device(), product, returns=c_bool):
            return None
        call("backend_tensor_set", node, blocks.data_ptr(), 0, blocks.nbytes)
        return node

    def quantised(self, weight: torch.Tensor, quant: str) -> Node:
        """A weight as llama.cpp loads it: repacked, if ggml has a faster layout for it on this processor."""
        blocks = quantise(weight, QUANTS[quant])
        nodes = (self.weight(blocks, QUANTS[quant], buffer_type) for buffer_type in (REPACKED, PLAIN))
        return next(filter(None, nodes))

    def input(self, tensor: torch.Tensor) -> Node:
        tensor = tensor.contiguous()
        self.memory.append(tensor)
        node = self.tensor(TYPES[tensor.dtype], tensor.shape)
        TensorHead.from_address(node).data = tensor.data_ptr()
        return node

    def op(self, name: str, *arguments: Any) -> Node:
        """A node of `ggml_<name>`."""
        node: Node = call(name, self.context, *arguments)
        return node

    def finish(self, result: Node) -> "Graph":
        """ggml's allocator places the nodes as it does for llama.cpp: in place, or in memory just freed."""
        self.graph = c_void_p(call("new_graph", self.context))
        call("build_forward_expand", self.graph, result)
        allocator = call("gallocr_new", buffer_types()[PLAIN])
        weakref.finalize(self, call, "gallocr_free", allocator)
        if not call("gallocr_alloc_graph", allocator, self.graph, returns=c_bool):
            raise MemoryError("ggml could not allocate a graph")
        count = call("nelements", result, returns=c_int64)
        self.result = torch.frombuffer((c_float * count).from_address(address(result)), dtype=torch.float32)

        threads = torch.get_num_threads()
        self.plan = call("graph_plan", self.graph, threads, thread_pool(threads), returns=ComputePlan)
        self.memory.append(torch.empty(self.plan.work_size, dtype=torch.uint8))
        self.plan.work_data = self.memory[-1].data_ptr()
        return self

    def reading(self, addresses: dict[Node, int]) -> Callable[[], torch.Tensor]:
        """The same graph on other inputs. Its own memory stays warm, as from one layer to the next."""
        heads = [(TensorHead.from_address(node), data) for node, data in addresses.items()]

        def compute() -> torch.Tensor:
            for head, data in heads:
                head.data = data
            return self()

        return compute

    def __call__(self) -> torch.Tensor:
        """The result, flattened. It is the graph's memory."""
        if library().ggml_graph_compute(self.graph, ctypes.byref(self.plan)) != 0:
            raise RuntimeError("ggml could not compute a graph")
        return self.result
