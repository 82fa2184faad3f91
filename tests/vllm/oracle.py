"""What transformers makes of a reply."""

import torch

SMOL, GRANITE = "HuggingFaceTB/SmolLM2-135M-Instruct", "ibm-granite/granite-3.1-1b-a400m-instruct"


@torch.no_grad()
def logits_before(model, prompt, reply):
    """Those from which each of the reply's tokens was chosen."""
    return model(torch.tensor([[*prompt, *reply[:-1]]]), logits_to_keep=len(reply)).logits[0].float()


def shortfalls(model, prompt, reply):
    """By how much each token's logit is below the first choice's."""
    logits = logits_before(model, prompt, reply)
    return logits.max(1).values - logits[range(len(reply)), list(reply)]


def assert_greedy(model, outputs, tolerance=1e-3):
    for output in outputs:
        worst = shortfalls(model, output.prompt_token_ids, output.outputs[0].token_ids).max()
        assert worst <= tolerance, (output.request_id, worst)


def prompts(*lengths, vocabulary=97):
    generator = torch.Generator().manual_seed(len(lengths))
    return [
        {"prompt_token_ids": torch.randint(2, vocabulary, (n,), generator=generator).tolist()}
        for n in lengths
    ]
