"""The tree of nested domains: its cuts, and each spot's confidence in any labelling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse


@dataclass(frozen=True)
class Tree:
    """Nested domains. Spots belong to pools, and pools to leaves, which are numbered in the order of splitting."""

    pools: np.ndarray  # of each spot
    leaves: np.ndarray  # of each pool
    parents: np.ndarray  # of each leaf: the earlier one that it was split from
    profiles: (
        np.ndarray
    )  # the product of two rows says how far those pools were clustered with the same others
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
        """From 0 to 1, each spot's mean similarity to the spots of its own domain, less that to the next domain."""
        labels = by_size(labels)
        if not labels.any():
            return np.ones(len(labels), np.float32)
        shares = (1 / np.bincount(labels)).astype(np.float32)[labels]
        means = sparse.csr_matrix((shares, (labels, self.pools)), (labels.max() + 1, len(self.leaves)))
        similarity = self.profiles @ (means @ self.profiles).T
        second = np.sort(similarity, axis=1)[:, -2]
        return np.clip(similarity[self.pools, labels] - second[self.pools], 0, 1)


def by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber whole-number labels from 0, from the commonest to the rarest."""
    labels = labels - labels.min(initial=0)
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]


def stored(record: Mapping[str, Any], obsm: Mapping[str, Any]) -> Tree | None:
    """The tree in the record of some domains, or None if they have none."""
    tree = record.get("tree")
    if tree is None or tree["pools_key"] not in obsm:
        return None
    arrays = np.asarray(obsm[tree["pools_key"]])[:, 0], tree["leaves"], tree["parents"], tree["profiles"]
    return Tree(*arrays, int(tree["n_automatic"]), bool(tree["is_spatial"]))
