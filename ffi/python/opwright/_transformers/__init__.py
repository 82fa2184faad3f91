"""opwright inside transformers.

``interfaces`` gives transformers an attention function and an experts function. ``accelerate`` goes
further: it gives each module that it recognises a `Replacement` for its ``forward``, and records the layers
and models that are made of those as ``programs``.
"""

import sys

from . import format_1

sys.modules[f"{__name__}.layer"] = sys.modules[f"{__name__}.step"] = format_1
