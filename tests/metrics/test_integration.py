"""Integration scores against literal definitions, other libraries and known answers."""

import numpy as np
import pytest
from harmonypy.lisi import compute_lisi
from scipy.spatial.distance import cdist
from scipy.stats import entropy

from stkit.metrics import integration


@pytest.fixture(scope="module")
def points():
    rng = np.random.default_rng(0)
    labels, batch = rng.integers(3, size=500), rng.choice(3, 500, p=[0.6, 0.3, 0.1])
    z = rng.normal(size=(500, 5)) + 3 * np.eye(5)[labels] + np.eye(5)[batch + 2]
    return z, batch, labels


def silhouettes(z, groups):
    member = np.eye(groups.max() + 1)[groups]
    means = cdist(z, z) @ member / (member.sum(axis=0) - member)
    own, other = means[member > 0], np.where(member > 0, np.inf, means).min(axis=1)
    return (other - own) / np.maximum(own, other)


def test_scores_match_their_definitions(points):
    z, batch, labels = points
    scores, near = integration.integration_scores(z, batch, labels), cdist(z, z).argsort(axis=1)[:, 1:101]
    shares = np.eye(3)[batch[near]].sum(axis=1) / np.bincount(batch)
    assert scores["batch_entropy"] == pytest.approx(entropy(shares, base=3, axis=1).mean())
    assert scores["cASW"] == pytest.approx((1 + silhouettes(z, labels).mean()) / 2)
    mixing = [1 - abs(silhouettes(z[labels == n], batch[labels == n])).mean() for n in range(3)]
    assert scores["bASW"] == pytest.approx(np.mean(mixing))


def test_lisi_matches_harmonypy(points):
    import pandas as pd

    z, batch, labels = points
    slices, types = np.median(compute_lisi(z, pd.DataFrame({"b": batch, "l": labels}), ["b", "l"]), axis=0)
    scores = integration.integration_scores(z, batch, labels)
    assert (scores["bLISI"], scores["cLISI"]) == pytest.approx(((slices - 1) / 2, (3 - types) / 2), abs=0.005)


def test_separate_slices_score_nothing_and_halve_connectivity():
    batch, labels = np.arange(800) % 2, np.arange(800) // 400
    z = np.random.default_rng(0).normal(size=(800, 2)) + 100 * np.c_[batch, labels]
    scores = integration.integration_scores(z, batch, labels)
    known = {"batch_entropy": 0, "bLISI": 0, "graph_connectivity": 0.5, "cLISI": 1}
    assert {name: scores[name] for name in known} == pytest.approx(known)


def test_unlabelled_spots_count_only_towards_mixing(points):
    z, batch, labels = points
    partial = integration.integration_scores(z, batch, np.where(np.arange(500) < 300, labels, -1))
    assert partial["cASW"] == integration.integration_scores(z[:300], batch[:300], labels[:300])["cASW"]
    assert partial["bLISI"] == integration.integration_scores(z, batch, labels)["bLISI"]
    assert integration.agreement(np.array([0, 0, 1, 1, -1]), np.array([5, 5, 2, 2, 5])) == {
        "ARI": 1,
        "NMI": 1,
    }


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_agreement_matches_scikit_learn(seed):
    from sklearn.metrics import adjusted_rand_score, normalized_mutual_info_score

    rng = np.random.default_rng(seed)
    labels = rng.integers(rng.integers(1, 5), size=rng.choice([1, 3, 200]))
    clusters = labels * rng.integers(3) + rng.integers(rng.integers(1, 4), size=len(labels))
    expected = adjusted_rand_score(labels, clusters), normalized_mutual_info_score(labels, clusters)
    assert tuple(integration.agreement(labels, clusters).values()) == pytest.approx(expected, abs=1e-9)
