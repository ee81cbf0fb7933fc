"""The tree of nested domains: its cuts, and each spot's confidence in any labelling."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse


@dataclass(frozen=True)
class Tree:
    """Nested domains. Spots belong to pools, and pools to leaves, which are numbered in the order of splitting."""

    pools: np.ndarray  # of each spot
    leaves: np.ndarray  # of each pool
    parents: np.ndarray  # of each leaf: the earlier one that it was split from
    profiles: np.ndarray  # of each pool; their product says how far two were clustered with the same others
    n_automatic: int
    is_spatial: bool  # False if neighbours are no more alike than by chance

    def cut(self, n_domains: int | None = None) -> np.ndarray:
        """Each spot's domain, numbered from the largest. There are fewer only if the tree has fewer leaves."""
        return self.split(np.ones(len(self.pools), bool), n_domains or self.n_automatic)

    def split(self, spots: np.ndarray, into: int = 2) -> np.ndarray:
        """Labels, from the largest, for the spots of a mask, by the first cut that parts them `into` groups."""
        leaves = self.leaves[self.pools[spots]]
        present, domains = np.flatnonzero(np.bincount(leaves)), np.arange(len(self.parents))
        for leaf in range(len(self.parents) - 1, 0, -1):
            if len(np.unique(domains[present])) <= into:
                break
            domains[domains == leaf] = self.parents[leaf]
        return by_size(domains[leaves])

    def confidence(self, labels: np.ndarray) -> np.ndarray:
        """Each spot's silhouette width (Rousseeuw 1987) by the cosine distance of profiles, or 0 if negative."""
        labels = by_size(labels)
        if not labels.any():
            return np.ones(len(labels), np.float32)
        shares = (1 / np.bincount(labels)).astype(np.float32)[labels]
        means = sparse.csr_matrix((shares, (labels, self.pools)), (labels.max() + 1, len(self.leaves)))
        distances = 1 - self.profiles @ (means @ self.profiles).T
        second = np.sort(distances, axis=1)[self.pools, 1] + 1e-6
        return np.clip(1 - distances[self.pools, labels] / second, 0, 1)


def by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber whole-number labels from 0, from the commonest to the rarest."""
    labels = labels - labels.min(initial=0)
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]
