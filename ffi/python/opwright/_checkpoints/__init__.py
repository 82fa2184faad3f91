"""Checkpoints, from their files to an accelerated model.

A reader, `gguf` or `safetensors`, describes each matrix as a `Stored` weight without touching its bytes.
transformers builds the model from `Deferred` tensors that stand for those, and each is read and packed when
`accelerate` comes to it.
"""
