"""Whole models and decoder layers as recorded programs.

`graph` follows a module's own ``forward`` down to its parts, for which `stubs` stand, so no layout is written
out here. `lowering` records such a graph for one size of call, `batch` says where the tokens lie in the
cache, and `runner` feeds the programs. `layer` and `model` are the replacements that decide whether a call
may take them. `generation` is the loop around a model.
"""
