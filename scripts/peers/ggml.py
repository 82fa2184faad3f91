"""ggml's CPU back end through ctypes, on memory that torch owns."""

import ctypes
import itertools
import os
import weakref
from ctypes import c_bool, c_float, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import torch

TYPES = {torch.float32: 0, torch.float16: 1, torch.int32: 26, torch.bfloat16: 30}
#: For each of our modes, ggml's nearest type, and the bytes in its block of 32 elements.
QUANTS = {"int8": (8, 34), "w8a8": (8, 34), "int4": (2, 18)}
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


class Graph:
    """Collects nodes; once `finish` has named the result, calling it computes that."""

    def __init__(self, weights: "Graph | None" = None) -> None:
        """It keeps alive another graph, whose nodes it may then use."""
        self.weights = weights
        self.library = ctypes.CDLL(str(Path(os.environ["GGML_LIB"], "libggml-cpu.so")))
        self.library.ggml_log_set(IGNORE, None)
        self.library.ggml_cpu_init()
        self.memory = [torch.empty(1 << 20, dtype=torch.uint8)]
        self.context = self.call("init", InitParams(1 << 20, self.memory[0].data_ptr(), True))

    def call(self, name: str, *arguments: Any, returns: Any = c_void_p) -> Any:
        function = self.library[f"ggml_{name}"]
        function.restype = returns
        kinds: dict[type, Any] = {int: c_int64, float: c_float}
        return function(*(kinds[type(a)](a) if type(a) in kinds else a for a in arguments))

    def quantised(self, weight: torch.Tensor, quant: str) -> Node:
        """A weight as llama.cpp loads it: repacked, if ggml has a faster layout for it on this processor."""
        kind, block = QUANTS[quant]
        codes = torch.empty(weight.numel() // 32 * block, dtype=torch.uint8)
        matrices = weight.view(-1, *weight.shape[-2:])
        for matrix, to in zip(matrices, codes.view(len(matrices), -1), strict=True):
            floats = matrix.float()
            self.call("quantize_chunk", kind, floats.data_ptr(), to.data_ptr(), 0, *matrix.shape, None)
        extents = (c_int64 * weight.ndim)(*reversed(weight.shape))
        node: Node = self.call("new_tensor", self.context, kind, weight.ndim, extents)

        backend = self.call("backend_cpu_reg")
        extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(
            self.call("backend_reg_get_proc_address", backend, b"ggml_backend_dev_get_extra_bufts")
        )(self.call("backend_reg_dev_get", backend, 0))
        for kind in itertools.takewhile(bool, extras):
            if self.call("backend_buft_name", kind, returns=ctypes.c_char_p) == b"CPU_REPACK":
                buffer = self.call("backend_buft_alloc_buffer", kind, len(codes))
                weakref.finalize(self, self.library.ggml_backend_buffer_free, c_void_p(buffer))
                self.call("backend_tensor_alloc", buffer, node, self.call("backend_buffer_get_base", buffer))
        head = TensorHead.from_address(node)
        if head.extra:
            self.call("backend_tensor_set", node, codes.data_ptr(), 0, len(codes))
        else:
            self.memory.append(codes)
            head.buffer, head.data = None, codes.data_ptr()
        return node

    def input(self, tensor: torch.Tensor) -> Node:
        tensor = tensor.contiguous()
        self.memory.append(tensor)
        extents = (c_int64 * tensor.ndim)(*reversed(tensor.shape))
        node: Node = self.call("new_tensor", self.context, TYPES[tensor.dtype], tensor.ndim, extents)
        TensorHead.from_address(node).data = tensor.data_ptr()
        return node

    def op(self, name: str, *arguments: Any) -> Node:
        """A node of `ggml_<name>`, with memory of its own unless it is a view."""
        node: Node = self.call(name, self.context, *arguments)
        head = TensorHead.from_address(node)
        if not head.view_source:
            dtype = next(dtype for dtype, code in TYPES.items() if code == head.type)
            self.memory.append(torch.empty(tuple(reversed(head.extents)), dtype=dtype))
            head.data = self.memory[-1].data_ptr()
        return node

    def finish(self, result: Node) -> "Graph":
        """`result` must be the last node that was made."""
        self.result = self.memory[-1]
        self.graph = self.call("new_graph", self.context)
        self.call("build_forward_expand", self.graph, result)
        self.plan = self.call("graph_plan", self.graph, torch.get_num_threads(), None, returns=ComputePlan)
        self.memory.append(torch.empty(self.plan.work_size, dtype=torch.uint8))
        self.plan.work_data = self.memory[-1].data_ptr()
        return self

    def __call__(self) -> torch.Tensor:
        if self.library.ggml_graph_compute(c_void_p(self.graph), ctypes.byref(self.plan)) != 0:
            raise RuntimeError("ggml could not compute a graph")
        return self.result
