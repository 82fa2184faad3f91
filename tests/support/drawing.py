"""The tokens that given random numbers draw from the distributions of transformers' `generate`."""

import torch
from transformers import AutoModelForCausalLM


def draw_tokens(folder, prompt, numbers, **sampling):
    """For each number, the token at which the probabilities, added up by id, pass it."""
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    options = {"do_sample": True, "top_k": 0, "output_scores": True, "return_dict_in_generate": True}
    text = list(prompt)
    for number in numbers:
        ids = torch.tensor([text])
        step = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=1, **options | sampling
        )
        text.append(int((step.scores[0][0].double().softmax(0).cumsum(0) <= number).sum()))
    return text[len(prompt) :]
