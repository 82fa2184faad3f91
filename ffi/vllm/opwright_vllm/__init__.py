"""vLLM's server and scheduler on a CPU, with opwright as the whole of its worker.

`arguments` adapts or refuses what the user asks of vLLM, and `platform` tells vLLM of the `worker`. That
loads the `model` that `opwright.from_pretrained` makes, takes its share of the `machine`, and runs each step
of the scheduler's `requests` as one recorded program. `sampler` and `logprobs` read the logits.

vLLM calls the two functions here in each of its processes.
"""

import os


def platform_name() -> str | None:
    """None on a machine whose accelerator vLLM would use."""
    from vllm.platforms import builtin_platform_plugins

    ignored = {"cpu", "cuda"} if os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1") else {"cpu"}
    if any(find() for name, find in builtin_platform_plugins.items() if name not in ignored):
        return None
    return "opwright_vllm.platform.OpwrightPlatform"


def register() -> None:
    from vllm.platforms import current_platform

    if type(current_platform).__module__ == f"{__name__}.platform":
        from . import arguments, model

        model.register_architectures()
        arguments.install()
