"""The one nearest-neighbour search, for a shared memory and for one memory a slot."""

import torch
from torch import Tensor

PAIRS_AT_ONCE = 2**20


def nearest(queries: Tensor, memory: Tensor, k: int, held: Tensor | None = None) -> Tensor:
    """Squared distances from `[G, Q, D]` queries to their k nearest of `[G, M, D]`, as `[G, Q, k]`.

    They are in rising order. Only the entries where `[G, M]` `held` is true count, and the place of a
    neighbour that is missing holds infinity. There are fewer columns if M is less than k.
    """
    lengths = memory.square().sum(2)
    if held is not None:
        lengths = torch.where(held, lengths, torch.inf)
    parts = queries.split(max(PAIRS_AT_ONCE // lengths.numel(), 1), dim=1)
    return torch.cat([_search(part, memory, lengths, min(k, memory.shape[1])) for part in parts], dim=1)


def _search(queries: Tensor, memory: Tensor, lengths: Tensor, k: int) -> Tensor:
    # A query's own length changes no ranking, so it is left out.
    ranks, places = torch.baddbmm(lengths.unsqueeze(1), queries, memory.mT, alpha=-2).topk(k, largest=False)
    found = memory.gather(1, places.flatten(1).unsqueeze(2).expand(-1, -1, memory.shape[2]))
    # Worked out again, because the product rounds: a state must lie at exactly 0 from itself.
    distances = (found.unflatten(1, (-1, k)) - queries.unsqueeze(2)).square().sum(3)
    return torch.where(ranks.isfinite(), distances, torch.inf).sort().values


def kth_distance(queries: Tensor, memory: Tensor, k: int) -> Tensor:
    """From each of `[Q, D]` to its k-th nearest of `[M, D]`; to the farthest, if there are fewer."""
    return nearest(queries.unsqueeze(0), memory.unsqueeze(0), k)[0, :, -1].sqrt()
