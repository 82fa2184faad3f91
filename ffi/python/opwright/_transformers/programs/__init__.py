"""Whole models and layers as recorded programs.

`tracer` runs a module's own ``forward`` on the tensors of `rows`, and so finds its `graph`: no layout is
written out here. `operations` and `routing` follow what torch does, and `lengths` what the code does with
sizes. `stubs` stand for the parts, and `attending`, `rotation` and `recurrent` for the functions in which
tokens meet; `surroundings` gathers those.

`fusion` joins nodes, and `lowering` records a graph for one size of call. `runner` feeds such `recordings` a
`batch`, with the `holdings` and the `sources` of its cache.

`layer`, `decoder` and `encoder` are the replacements that decide whether a call may take a program.
`generation` is the loop around a decoder, and `suppression` a part of Whisper's. `paged` runs a
decoder for a server.
"""
