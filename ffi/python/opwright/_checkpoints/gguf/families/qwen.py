"""Qwen2 and Qwen3."""

from typing import Any

from ..family import Family, Settings, experts, shared_expert
from ..keys import Keys


def _expert_size(keys: Keys) -> Any:
    return keys.get("expert_feed_forward_length") or keys["feed_forward_length"] // keys["expert_used_count"]


def _shared_expert_size(keys: Keys) -> Any:
    return keys.get("expert_shared_feed_forward_length") or keys["feed_forward_length"]


def _mixture(keys: Keys, renormalizes: bool) -> dict[str, Any]:
    dense = [layer for layer in range(keys.layers) if not keys.has_tensor("ffn_gate_inp.weight", layer)]
    return {"mlp_only_layers": dense, "norm_topk_prob": renormalizes}


def _qwen_3_moe(keys: Keys) -> dict[str, Any]:
    keys.expect("expert_shared_feed_forward_length", 0)
    return _mixture(keys, renormalizes=True)


_EXPERTS: Settings = {**experts("num_experts"), "moe_intermediate_size": _expert_size}

QWEN_2 = Family("qwen2")
QWEN_3 = Family("qwen3")
QWEN_2_MOE = Family(
    "qwen2_moe",
    {**_EXPERTS, "shared_expert_intermediate_size": _shared_expert_size},
    lambda keys: _mixture(keys, renormalizes=False),
    shared_expert("mlp.shared_expert") | {"ffn_gate_inp_shexp": "mlp.shared_expert_gate"},
)
QWEN_3_MOE = Family("qwen3_moe", _EXPERTS, _qwen_3_moe)
