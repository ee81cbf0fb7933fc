"""Cluster a centre, and carry its clusters back to the slices."""

from contextlib import suppress
from numbers import Integral
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy import sparse
from scipy.cluster import vq

from stkit import _access, keys
from stkit._core import points
from stkit._core.rows import dense, log_normalize
from stkit.domains.tree import by_size
from stkit.errors import InputError
from stkit.registration.frame import Slice
from stkit.tl._center import read_slices, stored_center, stored_plans

_SAMPLE = 10_000
_MOST_CLUSTERS = 12
_LEAST_GAIN = 0.1  # in log inertia, for one more cluster


def center_clusters(
    adata: AnnData,
    centre: AnnData,
    *,
    n_clusters: int | None = None,
    normalize: Literal["shares", "log"] = "shares",
    key_added: str = keys.CENTER_CLUSTER,
    rng: int = 0,
) -> None:
    """Run k-means on the centre's factors, and write `obs[key_added]` of the centre and of its slices.

    A slice's spot takes the cluster that sends it the most mass. Beyond the overlap, it takes the one that
    its neighbourhood resembles most. Slices left out of the centre get missing values.

    Parameters
    ----------
    n_clusters
        By default, clusters are added while each takes about a tenth off the spread within them.
    normalize
        "shares" scales each spot's factor weights to sum 1; "log" also takes logs, as PASTE does for tumours.

    Notes
    -----
    Clusters are named "1", "2", ... from the largest, or "specimen: 1", ... if `adata` has several specimens.
    """
    record = stored_center(centre)
    parameters = record["parameters"]
    _access.lookup(dict.fromkeys(["shares", "log"]), normalize, "The list of normalisations")
    if n_clusters is not None and not (isinstance(n_clusters, Integral) and 1 <= n_clusters <= centre.n_obs):
        raise InputError(f"n_clusters is {n_clusters!r}. Give a whole number from 1 to {centre.n_obs}.")
    rows, plans = _access.slice_rows(adata, parameters["slice_key"]), stored_plans(adata, centre)

    factors, random = _access.finite_rows(centre, keys.NMF), np.random.default_rng(rng)
    shares = factors / factors.sum(axis=1, keepdims=True)
    features = shares if normalize == "shares" else np.log1p(100 * shares)
    some = random.permutation(centre.n_obs)[: max(_SAMPLE, n_clusters or 0)]
    n_clusters = n_clusters or _count_clusters(shares[some[:2000]], random)
    labels = by_size(vq.vq(features, _kmeans(features[some], n_clusters, 30, random)[1])[0])
    votes = (plans.T @ points.averager(labels).sign().T).tocsr()
    specimens = _access.specimens(adata, parameters["slice_key"])
    prefix = f"{record['specimen']}: " if len(specimens) > 1 else ""
    names = [f"{prefix}{number + 1}" for number in range(labels.max() + 1)]
    centre.obs[key_added] = pd.Categorical.from_codes(labels, names)

    own = [name for name in record["slices"]["slice"] if name in rows]
    earlier = pd.Categorical(adata.obs.get(key_added, [None] * adata.n_obs))
    column = np.array(earlier, object)
    column[np.concatenate([rows[name] for name in own])] = None
    others = earlier.categories.intersection(pd.unique(column), sort=False).difference(names, sort=False)
    reached = [name for name in own if votes[rows[name]].nnz]
    for name, section in read_slices(adata, reached, parameters).items():
        column[rows[name]] = np.array(names, object)[_carry(votes[rows[name]].toarray(), section)]
    adata.obs[key_added] = pd.Categorical(column, [*others, *names])


def _kmeans(
    values: np.ndarray, count: int, restarts: int, rng: np.random.Generator
) -> tuple[float, np.ndarray]:
    """The least inertia, and its means. scikit-learn's k-means would add 1.5 s of imports to a run."""
    count, fits = min(count, len(np.unique(values.round(5), axis=0))), [(np.inf, values[:1])]
    for _ in range(restarts):
        with suppress(vq.ClusterError):  # a cluster ran empty
            means = vq.kmeans2(values, count, 25, minit="++", missing="raise", check_finite=False, rng=rng)[0]
            fits.append((np.square(vq.vq(values, means)[1]).sum(), means))
    return min(fits, key=lambda fit: fit[0])


def _count_clusters(shares: np.ndarray, rng: np.random.Generator) -> int:
    """The count after which one more gains too little. On logs, the noise of small shares would hide gains."""
    counts = np.arange(1, min(_MOST_CLUSTERS, 1 + len(shares) // 10) + 1)
    inertias = np.array([_kmeans(shares, int(count), 3, rng)[0] for count in counts])
    return int(counts[np.argmin(np.log(inertias + 1e-9) + _LEAST_GAIN * counts)])


def _carry(votes: np.ndarray, section: Slice) -> np.ndarray:
    """Each spot's best-voted cluster or, without votes, the one whose mean its neighbourhood is nearest."""
    labels, matched = votes.argmax(axis=1), votes.any(axis=1)
    if matched.all():
        return labels

    def expression(rows: np.ndarray) -> sparse.csr_matrix:
        return log_normalize(section.values[rows]) if section.is_counts else section.values[rows]

    known = np.flatnonzero(matched)[:: 1 + matched.sum() // (10 * _SAMPLE)]
    present, members = np.unique(labels[known], return_inverse=True)
    means = dense(points.averager(members).astype(np.float32) @ expression(known))
    around = points.kernel(section.xy, section.xy[~matched], np.inf, 7)
    near = np.unique(around.indices)
    likeness = expression(near) @ means.T - (means**2).sum(axis=1) / 2
    labels[~matched] = present[(around[:, near] @ likeness).argmax(axis=1)]
    return labels
