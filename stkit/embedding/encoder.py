"""The two-layer graph encoder, run on the two-hop neighbourhood of a batch of spots."""

from functools import partial

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn

from stkit.embedding.settings import Settings


class Batch:
    """Some spots, with all that two graph convolutions need in order to be exact for them.

    `graph` has a loop on every spot. Its values say how readily each edge is kept in a view.
    """

    def __init__(
        self,
        spots: np.ndarray,
        features: np.ndarray | sparse.csr_matrix,
        graph: sparse.csr_matrix,
        device: str,
    ) -> None:
        nodes, order = np.unique(spots, return_inverse=True)
        self.sizes = []  # nodes within 0 and 1 hops; those at 2 hops come last
        for _ in range(2):
            self.sizes.append(len(nodes))
            reached = np.zeros(graph.shape[0], bool)
            reached[graph[nodes].indices] = True
            reached[nodes] = False
            nodes = np.concatenate([nodes, np.flatnonzero(reached)])
        edges, local = graph[nodes], np.empty(graph.shape[0], np.int64)
        local[nodes] = np.arange(len(nodes))
        self.nodes, self.starts, self.keeping = nodes, edges.indptr.astype(np.int64), edges.data
        self.target = np.repeat(np.arange(len(nodes)), np.diff(self.starts))
        self.source = local[edges.indices[: self.starts[self.sizes[1]]]]
        self.loop = edges.indices == nodes[self.target]
        block = features[nodes]
        self.x = torch.as_tensor(block if isinstance(block, np.ndarray) else block.toarray(), device=device)
        self.order = torch.as_tensor(order, device=device)

    def weights(self, edge_weights: np.ndarray | float) -> Tensor:
        """D^-½ (A + I) D^-½ on the edges into nodes within one hop, where A holds `edge_weights`."""
        values, n = np.where(self.loop, np.float32(1), edge_weights), len(self.source)
        scale = np.add.reduceat(values, self.starts[:-1]) ** -0.5
        weights = values[:n] * scale[self.source] * scale[self.target[:n]]
        return torch.as_tensor(weights, dtype=torch.float32, device=self.x.device)


class Network(nn.Module):
    """The encoder, the projection head of the contrastive loss and a linear read-out of the inputs."""

    def __init__(self, n_features: int, settings: Settings) -> None:
        super().__init__()
        width, self.edge_weight = settings.width or n_features, settings.edge_weight
        # torch-geometric's GCNConv is the tests' oracle. Release 2.8 cannot be imported with torch 2.16.
        self.first, self.second = nn.Linear(n_features, settings.hidden), nn.Linear(settings.hidden, width)
        for layer in (self.first, self.second):
            nn.init.xavier_uniform_(layer.weight)
            nn.init.zeros_(layer.bias)
        self.activation = nn.PReLU()
        self.head = nn.Sequential(nn.Linear(width, settings.head), nn.ELU(), nn.Linear(settings.head, width))
        self.read_out = nn.Linear(width, n_features)
        self.shortcut = nn.Parameter(torch.eye(n_features, width)) if settings.shortcut else None
        if settings.shortcut:  # training starts from the inputs themselves
            nn.init.zeros_(self.second.weight)
            nn.init.eye_(self.read_out.weight)

    def forward(self, batch: Batch, mask: Tensor | float = 1, kept: np.ndarray | bool = True) -> Tensor:
        """Embed the batch's spots. `mask` has a row for each node within one hop; `kept` covers the edges."""
        weights, n = batch.weights(self.edge_weight * kept), batch.starts[batch.sizes[0]]
        source, starts = (
            torch.as_tensor(values, device=weights.device) for values in (batch.source, batch.starts)
        )
        sum_neighbours = partial(nn.functional.embedding_bag, mode="sum")
        # Each convolution sums its inputs before weighting them, so no gradient crosses the first's many edges.
        x = mask * sum_neighbours(source, batch.x, starts[: batch.sizes[1]], per_sample_weights=weights)
        hidden = self.activation(self.first(x))
        z = self.second(
            sum_neighbours(source[:n], hidden, starts[: batch.sizes[0]], per_sample_weights=weights[:n])
        )
        z = self.activation(z.index_select(0, batch.order))
        return z if self.shortcut is None else z + x[batch.order] @ self.shortcut
