"""The contrastive and spatial losses of Tacos (Tu and Zhang 2025)."""

import torch
from torch import Tensor
from torch.nn import functional


def info_nce(p: Tensor, q: Tensor, bonus: Tensor, temperature: float) -> Tensor:
    """Symmetric InfoNCE between two views, with `bonus[i] + bonus[j]` added to each cosine."""
    both = functional.normalize(torch.cat([p, q]))
    # bonus[i] is in every term of spot i's ratio, so only bonus[j] remains.
    logits = torch.addmm(bonus.repeat(2) / temperature, both / temperature, both.T)
    logits.fill_diagonal_(-torch.inf)
    return functional.cross_entropy(logits, torch.arange(len(both), device=p.device).roll(len(p)))


def spatial_constraint(z: Tensor, xy: Tensor | None) -> Tensor:
    """Mean of ρ(1 − δ) over all pairs, for distances ρ in space and δ in `z`, each over its maximum.

    Without positions ρ is 1, as in the authors' code.
    """
    squares = z.square().sum(dim=1)
    delta = (squares[:, None] + squares - 2 * z @ z.T).clamp(min=1e-8).sqrt()
    rho = torch.ones_like(delta) if xy is None else torch.cdist(xy, xy)
    return (rho / rho.max().clamp(min=1e-12) * (1 - delta / delta.max())).mean()
