"""The two-layer graph encoder, run on the two-hop neighbourhood of a batch of spots."""

import numpy as np
import torch
from scipy import sparse
from torch import Tensor, nn
from torch_geometric.nn import GCNConv


class Batch:
    """Some spots, with all that two graph convolutions need in order to be exact for them."""

    def __init__(
        self,
        spots: np.ndarray,
        features: np.ndarray | sparse.csr_matrix,
        graph: sparse.csr_matrix,
        device: str,
    ) -> None:
        nodes, self.order = np.unique(spots, return_inverse=True)
        self.sizes = [len(nodes)]  # nodes within 0, 1 and 2 hops, which come in that order
        local = np.full(graph.shape[0], -1, np.int32)
        local[nodes] = np.arange(len(nodes))
        for _ in range(2):
            reached = graph[nodes].indices
            new = np.unique(reached[local[reached] < 0])
            local[new] = len(nodes) + np.arange(len(new))
            nodes = np.concatenate([nodes, new])
            self.sizes.append(len(nodes))
        edges = graph[nodes].tocoo()
        self.nodes, self.source, self.target, self.keeping = nodes, local[edges.col], edges.row, edges.data
        block = features[nodes]
        self.x = torch.as_tensor(block if isinstance(block, np.ndarray) else block.toarray(), device=device)

    def layers(self, kept: np.ndarray | slice, edge_weight: float) -> list[tuple[Tensor, Tensor, int]]:
        """For each layer: the edges of D^-½ (A + I) D^-½, their weights and the number of outputs."""
        loops = np.arange(len(self.nodes))
        edges = np.stack([np.r_[self.source[kept], loops], np.r_[self.target[kept], loops]])
        values = np.where(edges[0] == edges[1], np.float32(1), np.float32(edge_weight))
        scale = np.bincount(edges[1], values).astype(np.float32) ** -0.5
        layers = []
        for size in self.sizes[1::-1]:
            edges, values = edges.compress(edges[1] < size, axis=1), values[edges[1] < size]
            weights = torch.as_tensor(values * scale[edges[0]] * scale[edges[1]], device=self.x.device)
            layers.append((torch.as_tensor(edges, device=self.x.device), weights, size))
        return layers


class Network(nn.Module):
    """The encoder, the projection head of the contrastive loss and a linear read-out of the inputs."""

    def __init__(self, n_features: int, width: int, hidden: int, head: int, edge_weight: float) -> None:
        super().__init__()
        self.convolutions = nn.ModuleList(
            [GCNConv(n_features, hidden, normalize=False), GCNConv(hidden, width, normalize=False)]
        )
        self.edge_weight = edge_weight
        self.activation = nn.PReLU()
        self.head = nn.Sequential(nn.Linear(width, head), nn.ELU(), nn.Linear(head, width))
        self.read_out = nn.Linear(width, n_features)

    def forward(
        self, batch: Batch, mask: Tensor | None = None, kept: np.ndarray | slice = slice(None)
    ) -> Tensor:
        x = batch.x if mask is None else batch.x * mask
        for convolution, (edges, weights, size) in zip(
            self.convolutions, batch.layers(kept, self.edge_weight), strict=True
        ):
            x = self.activation(convolution(x, edges, weights)[:size])
        return x.index_select(0, torch.as_tensor(batch.order, device=x.device))
