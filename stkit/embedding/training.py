"""The one training loop. A step costs the same however many spots there are."""

from copy import deepcopy
from dataclasses import replace
from itertools import combinations
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch.nn import functional

from stkit._core.neighbours import mutual_neighbours
from stkit._core.points import spatial_order
from stkit._core.progress import progress
from stkit._core.sampling import sample
from stkit._core.threads import blocks, one_torch_thread
from stkit.domains.clustering import graph_clusters
from stkit.embedding import losses
from stkit.embedding.encoder import Batch, Network
from stkit.embedding.graph import alpha_graph, communities
from stkit.embedding.inputs import Inputs
from stkit.embedding.settings import Settings
from stkit.embedding.smoothing import Pools
from stkit.embedding.views import Views, community_views, uniform_views
from stkit.errors import InputError, SolverError

_SLICES_A_STEP = 4
_PARTNER_SLICES = 3  # matched with each slice, on average, when there are too many to match all pairs
_REMATCH = 100  # steps between searches for mutual neighbours
_WINDOW = 25  # steps over which the loss is averaged
_RAMP_START, _RAMP_STEPS = 5, 100  # of γ, the weight of community strength


def choose_device(name: str) -> str:
    """Resolve "auto", and check that any other device can hold a tensor."""
    if name == "auto":
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return str(torch.zeros(1, device=name).device)
    except (AssertionError, RuntimeError) as error:
        raise InputError(f"torch cannot use device {name!r} here. Pass 'auto' or 'cpu'.") from error


@one_torch_thread()
def train(
    inputs: Inputs, pools: Pools, settings: Settings, rng: np.random.Generator, device: str
) -> tuple[np.ndarray, dict[str, Any]]:
    """Find communities, with the first stage if asked, and train the encoder on views that respect them.

    Returns the embedding, and a record of the mean `loss` of each 25 steps, the `steps` taken and the `device`.
    """
    device, graph = choose_device(device), alpha_graph(pools.xy, pools.slices)
    views, points = uniform_views(graph, len(pools.slices), inputs.features.shape[1]), inputs.guide
    if settings.communities == "embedding":
        weights: dict[str, Any] = {"contrastive_weight": 1, "spatial_weight": 0, "triplet_weight": 0}
        first_stage = replace(settings, steps=settings.first_stage_steps, **weights)
        points = _Trainer(inputs, pools, views, first_stage, rng, device).run()[0]
    if settings.communities == "spatial":
        found = [communities(graph[rows][:, rows], rng) for rows in pools.slices]
    elif settings.communities != "none":
        found = [graph_clusters(points[rows], rng, k=10) for rows in pools.slices]
    if settings.communities != "none":
        views = community_views(inputs.features, graph, pools.slices, np.concatenate(found))
    return _Trainer(inputs, pools, views, settings, rng, device).run()


class _Trainer:
    def __init__(
        self,
        inputs: Inputs,
        pools: Pools,
        views: Views,
        settings: Settings,
        rng: np.random.Generator,
        device: str,
    ) -> None:
        self.inputs, self.pools, self.views, self.settings = inputs, pools, views, settings
        self.rng, self.device = rng, device
        self.graph = views.keeping + sparse.identity(len(pools.xy), np.float32, "csr")
        # Faint components are reconstructed as faithfully as strong ones.
        self.scale = self.tensor(inputs.guide.std(axis=0) + 1e-3) if settings.inputs == "components" else 1
        self.usable = [rows[inputs.usable[rows]] for rows in pools.slices]
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(int(rng.integers(2**31)))
            self.network = Network(inputs.features.shape[1], settings).to(device)

    def run(self) -> tuple[np.ndarray, dict[str, Any]]:
        settings, network = self.settings, self.network
        optimiser = torch.optim.Adam(network.parameters(), settings.learning_rate, fused=True)
        history: list[float] = []
        means: list[float] = []
        best, best_step = deepcopy(network), 0
        for step in progress("Training", range(settings.steps)):
            if step % _REMATCH == 0:
                triplets = self.triplets(best if step else None)
            if settings.anneal:
                remaining = 1 - step / settings.steps
                optimiser.param_groups[0]["lr"] = settings.learning_rate * min(1, 2 * remaining)
            optimiser.zero_grad()
            drawn = sample(triplets.shape[1], 1 + settings.batch_size // 4, self.rng)
            loss = self.loss(step, triplets[:, drawn])
            loss.backward()
            optimiser.step()
            history.append(loss.item())
            if not np.isfinite(history[-1]):
                raise SolverError(f"Training diverged at step {step}. Lower `learning_rate`.")
            if len(history) % _WINDOW == 0 or len(history) == settings.steps:
                means.append(float(np.mean(history[-_WINDOW:])))
                if means[-1] == min(means):
                    best, best_step = deepcopy(network), step
                elif step > settings.min_steps and step - best_step > settings.patience:
                    break
        order = np.concatenate([rows[spatial_order(self.pools.xy[rows])] for rows in self.pools.slices])
        record = {"loss": np.array(means), "steps": len(history), "device": self.device}
        return self.encode(best, order)[np.argsort(order)], record

    def batch(self, spots: np.ndarray) -> Batch:
        return Batch(spots, self.inputs.features, self.graph, self.device)

    def tensor(self, values: np.ndarray) -> torch.Tensor:
        return torch.as_tensor(values, dtype=torch.float32, device=self.device)

    @torch.no_grad()
    def encode(self, network: Network, spots: np.ndarray) -> np.ndarray:
        parts = (self.batch(spots[part]) for part in blocks(len(spots), 4096))
        return np.vstack([network(part).cpu().numpy() for part in parts])

    def triplets(self, network: Network | None) -> np.ndarray:
        """Anchors, their mutual neighbours in other slices and negatives from their own, as three rows."""
        found = [np.zeros((3, 0), int)]
        pairs = list(combinations(range(len(self.usable)), 2)) if self.settings.triplet_weight else []
        if not pairs:
            return found[0]
        drawn = [rows[sample(len(rows), self.settings.match_spots, self.rng)] for rows in self.usable]
        points = [self.encode(network, rows) if network else self.inputs.guide[rows] for rows in drawn]
        for number in sample(len(pairs), _PARTNER_SLICES * len(drawn), self.rng):
            a, b = pairs[number]
            matches = mutual_neighbours(points[a], points[b], self.settings.n_matches, self.rng)
            for own, other, (anchor, positive) in zip((a, b), (b, a), matches, strict=True):
                negative = self.rng.choice(drawn[own], len(anchor))
                found.append(np.stack([drawn[own][anchor], drawn[other][positive], negative]))
        return np.hstack(found)

    def loss(self, step: int, triplets: np.ndarray) -> torch.Tensor:
        settings, rng, network, views = self.settings, self.rng, self.network, self.views
        slices = [self.usable[number] for number in sample(len(self.usable), _SLICES_A_STEP, rng)]
        groups = [rows[sample(len(rows), max(settings.batch_size // len(slices), 2), rng)] for rows in slices]
        spots, sizes = np.concatenate(groups), [len(group) for group in groups]
        batch, projected = self.batch(spots), []
        for mask_rate, drop_rate in zip(settings.mask_rates, settings.drop_rates, strict=True):
            mask = self.tensor(rng.random(views.masking.shape) >= mask_rate * views.masking)
            kept = rng.random(len(batch.keeping), np.float32) < (1 - drop_rate) * batch.keeping
            view = network(batch, mask[self.pools.slice_of[batch.nodes[: batch.sizes[1]]]], kept)
            projected.append(network.head(view).split(sizes))
        clean, gamma = network(batch), np.clip((step - _RAMP_START) / _RAMP_STEPS, 0, 1)
        loss = self.tensor(np.zeros(()))
        for group, p, q, z in zip(groups, *projected, clean.split(sizes), strict=True):
            bonus = self.tensor(gamma * views.strength[group])
            loss = loss + settings.contrastive_weight * losses.info_nce(p, q, bonus, settings.temperature)
            if settings.spatial_weight:
                xy = self.tensor(self.pools.xy[group] - self.pools.xy[group[0]])
                spatial = losses.spatial_constraint(z, xy if settings.spatial_distances else None)
                loss = loss + settings.spatial_weight * spatial
        loss = loss / (1 if settings.sum_slices else len(groups))
        if triplets.size:
            anchor, positive, negative = network(self.batch(triplets.ravel())).chunk(3)
            hinge = functional.triplet_margin_loss(anchor, positive, negative, settings.margin)
            loss = loss + settings.triplet_weight * hinge
        if settings.reconstruction_weight:
            error = functional.mse_loss(network.read_out(clean), batch.x[batch.order] / self.scale)
            loss = loss + settings.reconstruction_weight * error
        return loss
