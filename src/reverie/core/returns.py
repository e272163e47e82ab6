"""Returns and advantages as pure functions. All of them follow one rule for episode boundaries.

Row k holds a step and the decision that led to it, and is valid if it ends a transition.
With d = gamma * cont, terms that a zero d multiplies are dropped by selection.
"""

import torch
from torch import Tensor

from reverie.compile.control import is_recording, scan


def bootstrap(reward: Tensor, discount: Tensor, value: Tensor) -> Tensor:
    """reward + discount * value, where a terminal value may be NaN."""
    return torch.where(discount > 0, torch.addcmul(reward, discount, value), reward)


def discounted_sums(terms: Tensor, discounts: Tensor) -> Tensor:
    """Solve x[k] = terms[k] + discounts[k] * x[k + 1] along the first axis, in log T passes."""
    if is_recording():
        # Compiled code pays nothing for a call, so it takes the rows one by one.
        backwards = (terms.flip(0), discounts.flip(0))
        return scan(_add_row, torch.zeros_like(terms[0]), backwards, len(terms)).flip(0)
    sums = terms.clone()
    discounts = discounts.clone()
    reach = 1
    while reach < len(terms):
        sums[:-reach] = bootstrap(sums[:-reach], discounts[:-reach], sums[reach:])
        discounts[:-reach] = discounts[:-reach] * discounts[reach:]
        reach *= 2
    return sums


def _add_row(following: Tensor, row: tuple[Tensor, Tensor]) -> tuple[Tensor, Tensor]:
    total = bootstrap(*row, following)
    return total, total


def gae(reward: Tensor, cont: Tensor, value: Tensor, valid: Tensor, gamma: float, lam: float) -> Tensor:
    """Generalised advantages (Schulman et al. 2016) for `[T, ...]` rows, and 0 on invalid ones.

    A[k] belongs to the decision in row k, which was made on the observation in row k-1.
    """
    discount = torch.where(valid, gamma * cont, 0.0)
    error = bootstrap(reward, discount, value) - value.roll(1, dims=0)
    return discounted_sums(torch.where(valid, error, 0.0), lam * discount)


def lambda_returns(
    reward: Tensor, cont: Tensor, value: Tensor, valid: Tensor, gamma: float, lam: float
) -> Tensor:
    """G[k] = r[k] + d[k] * ((1 - lam) * V[k] + lam * G[k + 1]) on valid rows, and 0 elsewhere.

    With V the best action's value, this is Peng's Q(lambda).
    """
    return torch.where(valid, gae(reward, cont, value, valid, gamma, lam) + value.roll(1, dims=0), 0.0)


def vtrace(
    reward: Tensor,
    cont: Tensor,
    value: Tensor,
    valid: Tensor,
    log_ratio: Tensor,
    gamma: float,
    lam: float = 1.0,
    *,
    max_rho: float = 1.0,
    max_trace: float = 1.0,
) -> tuple[Tensor, Tensor]:
    """V-trace (Espeholt et al. 2018) for `[T, ...]` rows: value targets and advantages, 0 on invalid rows.

    Row k has the target for the observation in row k-1, and the advantage of the decision made there, times
    its capped weight. `log_ratio` is that decision's log-probability now, less the one it was drawn with.
    """
    ratio = torch.where(valid, log_ratio, 0.0).exp()
    rho = ratio.clamp(max=max_rho)
    discount = torch.where(valid, gamma * cont, 0.0)
    before = value.roll(1, dims=0)
    error = torch.where(valid, bootstrap(reward, discount, value) - before, 0.0)
    correction = discounted_sums(rho * error, lam * discount * ratio.clamp(max=max_trace))
    advantage = rho * bootstrap(error, lam * discount, correction.roll(-1, dims=0))
    return torch.where(valid, before + correction, 0.0), advantage


def n_step_return(reward: Tensor, cont: Tensor, valid: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Fold `[B, n]` windows into a sum of rewards and the discount of the value that follows.

    A window's first row is valid, and no row is valid after an invalid one.
    """
    if reward.shape[1] == 1:
        return reward.squeeze(1), gamma * cont.squeeze(1)
    discounts = torch.where(valid, gamma * cont, 1.0).cumprod(1)
    weights = discounts[:, :-1]
    later = torch.where(valid[:, 1:] & (weights > 0), weights * reward[:, 1:], 0.0)
    return reward[:, 0] + later.sum(1), discounts[:, -1]
