"""The tree of nested domains: its cuts, and each spot's confidence in any labelling."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy import sparse

from stkit._core.neighbours import links


@dataclass(frozen=True)
class Tree:
    """Nested domains. Spots belong to pools, pools to leaves, and leaves to one domain of every cut."""

    pools: np.ndarray  # of each spot
    leaves: np.ndarray  # of each pool
    cuts: np.ndarray  # row k has each leaf's domain when there are k + 1 domains
    votes: np.ndarray  # pools × clusterings: the labels whose consensus this is
    n_automatic: int
    is_spatial: bool  # False if neighbours are no more alike than by chance

    def cut(self, n_domains: int | None = None) -> np.ndarray:
        """Each spot's domain, numbered from the largest. There are fewer only if the tree has fewer leaves."""
        return self.split(np.ones(len(self.pools), bool), n_domains or self.n_automatic)

    def split(self, spots: np.ndarray, into: int = 2) -> np.ndarray:
        """Labels, from the largest, for the spots of a mask, by the first cut that parts them `into` groups."""
        leaves = self.leaves[self.pools[spots]]
        present = np.flatnonzero(np.bincount(leaves))
        cut = next((cut for cut in self.cuts if len(set(cut[present])) >= into), self.cuts[-1])
        return by_size(cut[leaves])

    def confidence(self, labels: np.ndarray) -> np.ndarray:
        """From 0 to 1, how much more often each spot was clustered with its own domain than with the next."""
        labels = by_size(labels)
        if not labels.any():
            return np.ones(len(labels), np.float32)
        members = sparse.csr_matrix(
            (1 / np.bincount(labels)[labels], (labels, self.pools)), (labels.max() + 1, len(self.votes))
        )
        clusters = one_hot(self.votes)
        affinity = clusters @ (members @ clusters).toarray().T.astype(np.float32)
        second, first = np.sort(affinity, axis=1)[:, -2:].T
        own = affinity[self.pools, labels]
        return np.maximum(own - second[self.pools], 0) / (first[self.pools] + 1e-30)


def one_hot(votes: np.ndarray) -> sparse.csr_matrix:
    """Pools × the clusters of all clusterings. The product of two rows counts the clusters that they share."""
    ends = np.cumsum(votes.max(axis=0).astype(np.int32) + 1, dtype=np.int32)
    return links(votes + np.r_[np.int32(0), ends[:-1]], 1, ends[-1])


def by_size(labels: np.ndarray) -> np.ndarray:
    """Renumber whole-number labels from 0, from the commonest to the rarest."""
    labels = labels - labels.min(initial=0)
    return np.argsort(np.argsort(-np.bincount(labels), kind="stable"))[labels]


def stored(record: Mapping[str, Any], obsm: Mapping[str, Any]) -> Tree | None:
    """The tree in the record of some domains, or None if they have none."""
    tree = record.get("tree")
    if tree is None or tree["pools_key"] not in obsm:
        return None
    pools = np.asarray(obsm[tree["pools_key"]])[:, 0]
    return Tree(
        pools, tree["leaves"], tree["cuts"], tree["votes"], int(tree["n_automatic"]), bool(tree["is_spatial"])
    )
