"""opwright inside transformers.

``interfaces`` gives transformers an attention function and an experts function. ``accelerate`` goes
further, and gives each module that it recognises a `Replacement` for its ``forward``.
"""
