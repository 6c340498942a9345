"""Choose next tokens: transformers' distribution, with a random stream for each reply."""

import torch

from cogex.schemas.settings import Sampling


def penalised(logits: torch.Tensor, seen: torch.Tensor, penalty: float) -> torch.Tensor:
    """Make the tokens in `seen`, (reply, any number), less likely."""
    if penalty == 1:
        return logits
    scores = logits.gather(1, seen)
    return logits.scatter(1, seen, torch.where(scores < 0, scores * penalty, scores / penalty))


def distribution(scores: torch.Tensor, sampling: Sampling) -> tuple[torch.Tensor, torch.Tensor]:
    """The candidate tokens and their probabilities, each (reply, candidate).

    Top-p looks only at what top-k kept, which saves sorting the whole vocabulary.
    """
    k = min(sampling.top_k or scores.shape[1], scores.shape[1])
    values, tokens = scores.topk(min(k + 1, scores.shape[1]))
    floor = values[:, k - 1 : k]
    if (values[:, k:] == floor).any():  # Tokens that tie with the k-th stay in, as in transformers.
        values, tokens = scores.topk(int((scores >= floor).sum(1).max()))
    values = values.masked_fill(values < floor, -torch.inf) / sampling.temperature
    if sampling.top_p < 1:
        dropped = values.softmax(1).flip(1).cumsum(1).flip(1) <= 1 - sampling.top_p
        dropped[:, 0] = False
        values = values.masked_fill(dropped, -torch.inf)
    return tokens, values.softmax(1)


def choose(scores: torch.Tensor, sampling: Sampling, draws: torch.Tensor) -> torch.Tensor:
    """One token for each reply, from its own uniform draw in [0, 1)."""
    if sampling.greedy:
        return scores.argmax(1)
    tokens, probabilities = distribution(scores, sampling)
    # In order of id, rounding that swaps two near-equal candidates leaves the choice as it is.
    tokens, order = tokens.sort(1)
    cumulative = probabilities.gather(1, order).cumsum(1)
    total = cumulative[:, -1:]
    passed = (cumulative <= draws[:, None] * total) & (cumulative < total)
    return tokens.gather(1, passed.sum(1, keepdim=True))[:, 0]
