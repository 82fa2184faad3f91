"""A program of CANN's calls alone runs a layer of DeepSeek-V3 on two ranks, and matches transformers."""

import numpy as np
import torch
from checkout import ROOT
from transformers import DeepseekV3Config, DeepseekV3Model

HEADS, HIDDEN, PLAIN, ROTARY, LATENT, VALUE, INNER = 4, 128, 32, 16, 64, 24, 64
PROMPTS = [21, 7]
PAGE = 8
BLOCK_TABLE = torch.tensor([[5, 0, 3], [2, 4, 1]])


def make_model():
    sizes = {
        "hidden_size": HIDDEN,
        "num_attention_heads": HEADS,
        "num_key_value_heads": HEADS,
        "vocab_size": 8,
    }
    sizes |= {
        "q_lora_rank": 48,
        "kv_lora_rank": LATENT,
        "qk_nope_head_dim": PLAIN,
        "qk_rope_head_dim": ROTARY,
    }
    sizes |= {"v_head_dim": VALUE, "moe_intermediate_size": INNER, "num_hidden_layers": 1}
    routing = {"n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2}
    torch.manual_seed(0)
    model = DeepseekV3Model(DeepseekV3Config(**sizes, **routing, first_k_dense_replace=0)).eval()
    layer = model.layers[0]
    for tensor in layer.parameters():
        drawn = (
            torch.randn_like(tensor) / tensor.shape[-1] ** 0.5
            if tensor.dim() > 1
            else torch.rand_like(tensor) + 0.5
        )
        tensor.data = drawn.half().float()
    layer.mlp.gate.e_score_correction_bias = (torch.rand(16) / 4).half().float()
    # Both kinds of experts can hold these weights exactly.
    for tensor in layer.mlp.experts.parameters():
        codes, scales = quantise(tensor)
        tensor.data = codes * scales[..., None]
    return model


def quantise(weight):
    scales = 2 ** (weight.abs().amax(-1) / 127).log2().ceil()
    return (weight / scales[..., None]).round(), scales


def tiled(weight):
    """The memory of FRACTAL_NZ for `weight.T`, under that matrix's shape."""
    return weight.unflatten(0, (-1, 16)).mT.reshape(weight.T.shape)


def weights_of(layer, rank):
    def own(tensor, axis=0):
        return tensor.chunk(2, axis)[rank]

    attention, mlp = layer.self_attn, layer.mlp
    kv_up = own(attention.kv_b_proj.weight.view(HEADS, PLAIN + VALUE, LATENT))
    gate_up, down, shared = own(mlp.experts.gate_up_proj), own(mlp.experts.down_proj), mlp.shared_experts
    return {
        "input_norm": layer.input_layernorm.weight,
        "q_down": tiled(attention.q_a_proj.weight),
        "q_norm": attention.q_a_layernorm.weight,
        "q_up": tiled(own(attention.q_b_proj.weight)),
        "kv_down": tiled(attention.kv_a_proj_with_mqa.weight),
        "kv_norm": attention.kv_a_layernorm.weight,
        "key_weight": kv_up[:, :PLAIN],
        "value_weight": kv_up[:, PLAIN:].permute(2, 0, 1),
        "output": own(attention.o_proj.weight, 1).T,
        "post_attention_norm": layer.post_attention_layernorm.weight,
        "router": mlp.gate.weight.T,
        "router_bias": mlp.gate.e_score_correction_bias,
        # The FFN activates the second half of its hidden row, and SwigluQuant the first.
        "up_gate": gate_up.roll(INNER, 1).mT,
        "down": down.mT,
        "gate_up_codes": quantise(gate_up)[0].mT,
        "gate_up_scales": quantise(gate_up)[1],
        "down_codes": quantise(down)[0].mT,
        "down_scales": quantise(down)[1],
        "shared_up_gate": torch.cat([own(shared.up_proj.weight), own(shared.gate_proj.weight)]).T,
        "shared_down": own(shared.down_proj.weight, 1).T,
        "identity": torch.eye(HIDDEN),
        "block_table": BLOCK_TABLE,
        "latents": torch.full((6, PAGE, 1, LATENT), torch.nan),
        "rotary_keys": torch.full((6, PAGE, 1, ROTARY), torch.nan),
    }


def inputs_of(model, step, sequences, positions):
    x = torch.cat([sequence[own] for sequence, own in zip(sequences, positions, strict=True)])
    cos, sin = model.rotary_emb(x, torch.cat(positions)[None])
    slots = [
        pages[own // PAGE] * PAGE + own % PAGE for pages, own in zip(BLOCK_TABLE, positions, strict=True)
    ]
    inputs = {"x": x, "cos": cos[0], "sin": sin[0], "slots": torch.cat(slots)}
    inputs["ends"] = torch.tensor([len(own) for own in positions]).cumsum(0)
    inputs["lengths"] = torch.stack([own[-1] + 1 for own in positions])
    return {f"{step}_{name}": tensor for name, tensor in inputs.items()}


@torch.no_grad()
def test_a_deepseek_layer_on_two_ranks_matches_transformers(user_with_tree):
    model = make_model()
    model.norm = torch.nn.Identity()
    sequences = [torch.randn(length + 1, HIDDEN).half().float() for length in PROMPTS]
    outputs = [model(inputs_embeds=sequence[None]).last_hidden_state[0] for sequence in sequences]
    steps = {
        "prefill": [torch.arange(length) for length in PROMPTS],
        "decode": [torch.tensor([length]) for length in PROMPTS],
    }
    for rank in range(2):
        tensors = weights_of(model.layers[0], rank)
        for step, positions in steps.items():
            tensors |= inputs_of(model, step, sequences, positions)
        (user_with_tree.folder / str(rank)).mkdir()
        for name, tensor in tensors.items():
            numbers = np.concatenate([[tensor.dim()], tensor.shape, tensor.double().flatten()])
            numbers.tofile(user_with_tree.folder / f"{rank}/{name}.in")

    source = ROOT / "tests/clients/cann_deepseek.cpp"
    flags = "-std=c++17 -Wall -Wextra -Werror -pthread"
    user_with_tree.shell(f"c++ {flags} '{source}' $(pkg-config --cflags --libs opwright) && ./a.out")

    for step, positions in steps.items():
        expected = torch.cat([output[own] for output, own in zip(outputs, positions, strict=True)]).numpy()
        # f16 rounds a dozen times by 2^-11, and i8 twice by a 254th of a row's greatest element.
        for kind, tolerance in [("f16", 0.002), ("w8a8", 0.02)]:
            first, second = (
                np.fromfile(user_with_tree.folder / f"{rank}/{step}_{kind}.out") for rank in range(2)
            )
            error = np.abs(first - expected.flatten()).max() / np.abs(expected).max()
            print(f"{step} in {kind}: off by {error:.1e} of the greatest element")
            assert error < tolerance
            np.testing.assert_array_equal(first, second)
