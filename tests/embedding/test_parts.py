"""The parts that need no torch, against slow, literal readings of their definitions."""

import igraph
import numpy as np
import pytest
from scipy import sparse
from scipy.spatial import Voronoi
from scipy.spatial.distance import cdist

from stkit._core.neighbours import mutual_neighbours
from stkit.embedding import decoder, graph, labels, layout, views


@pytest.mark.parametrize("seed", range(4))
def test_alpha_edges_join_voronoi_cells_that_meet_within_the_radius(seed):
    xy = np.random.default_rng(seed).normal(size=(150, 2))
    radius = np.sort(cdist(xy, xy))[:, 1:16].mean()
    far = 1e3 * np.array([[1, 0], [-1, 0], [0, 1], [0, -1]])  # these close every cell
    cells, expected = Voronoi(np.vstack([xy, far])), set()
    for (i, j), ends in zip(np.sort(cells.ridge_points), cells.ridge_vertices, strict=True):
        if j < len(xy):
            a, b = cells.vertices[ends]
            closest = a + np.clip((xy[i] - a) @ (b - a) / ((b - a) @ (b - a)), 0, 1) * (b - a)
            if np.linalg.norm(closest - xy[i]) <= radius:
                expected.add((i, j))
    assert set(zip(*graph.alpha_edges(xy + 1e6), strict=True)) == expected


def test_collinear_spots_form_a_chain():
    edges = graph.alpha_edges(np.outer(np.arange(30.0), [1, 2]))
    assert edges.T.tolist() == [[n, n + 1] for n in range(29)]


def test_no_edge_joins_slices_with_identical_coordinates():
    xy = np.repeat(np.random.default_rng(0).random((80, 2)), 2, axis=0)
    slices = [np.arange(0, 160, 2), np.arange(1, 160, 2)]
    start, end = graph.alpha_graph(xy, slices).nonzero()
    assert len(start) > 600 and (start % 2 == end % 2).all()


def test_strengths_sum_to_modularity_and_views_follow_them():
    rng = np.random.default_rng(0)
    rows, x = np.arange(300), rng.random((300, 5)) * [1, 2, 4, 8, 0]
    adjacency = graph.alpha_graph(rng.random((300, 2)), [rows])
    community = graph.communities(adjacency, rng)
    made = views.community_views(x, adjacency, [rows], community)
    modularity = igraph.Graph.Adjacency(adjacency.toarray() > 0, mode="undirected").modularity(community)
    assert made.strength[np.unique(community, return_index=True)[1]].sum() == pytest.approx(modularity)

    score = np.log(made.strength @ x[:, :4])
    u = np.r_[score.max() - score, 0]
    np.testing.assert_allclose(made.masking[0], u / u.mean(), atol=1e-9)
    edges, s = made.keeping.tocoo(), made.strength
    b = np.where(community[edges.row] == community[edges.col], s[edges.row], -s[edges.row] - s[edges.col])
    np.testing.assert_allclose(edges.data, (b - b.min()) / (b - b.min()).mean(), atol=1e-5)


def test_mutual_neighbours_match_brute_force():
    a, b = np.split(np.random.default_rng(0).normal(size=(130, 4)), [50])
    for found, d in zip(mutual_neighbours(a, b, 3), (cdist(a, b), cdist(b, a)), strict=True):
        mutual = (d.argsort(1).argsort(1) < 3) & (d.argsort(0).argsort(0) < 3)
        rows = np.flatnonzero(mutual.any(axis=1))
        np.testing.assert_array_equal(found, [rows, np.where(mutual, d, np.inf).argmin(axis=1)[rows]])


def test_halves_add_up_and_are_independent():
    rng = np.random.default_rng(0)
    counts = sparse.csr_matrix(rng.poisson(3, (200, 100)), dtype=np.float32)
    first, second = (half.toarray().ravel() for half in decoder.halves(counts, rng))
    np.testing.assert_array_equal(first + second, counts.toarray().ravel())
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03 and first.mean() == pytest.approx(1.5, abs=0.03)


def test_each_gene_is_regressed_on_the_spots_that_measured_it(monkeypatch):
    monkeypatch.setattr(decoder, "_shrink", lambda scores: scores)
    rng, panel = np.random.default_rng(0), np.arange(600) % 3
    layer, measured = (
        rng.normal(panel[:, None] / 2, 1, (600, 4)),
        np.array([[1, 1, 0], [1, 0, 0], [1, 1, 1]], bool),
    )
    x = (layer @ rng.normal(size=(4, 3)) + rng.normal(5, 1, (600, 3))) * measured[panel]
    weights = decoder._regress(layer, sparse.csr_matrix(x), measured, panel)
    for gene, rows in enumerate(measured[panel].T):
        expected = np.linalg.lstsq(np.c_[layer, np.ones(600)][rows], x[rows, gene])[0]
        np.testing.assert_allclose(weights[:, gene], expected, atol=0.03)


def test_carrying_equals_products_of_plans_from_both_sides():
    rng, slices = np.random.default_rng(0), np.split(np.random.default_rng(1).permutation(20), 4)
    steps, plans = rng.random((3, 5, 5)), np.zeros((20, 20))
    for number, step in enumerate(steps):
        plans[np.ix_(slices[number], slices[number + 1])] = step
    values, known = rng.random((20, 2)), np.isin(np.arange(20), [*slices[0], *slices[3]])
    found = labels.carry(sparse.csr_matrix(values), known, sparse.csr_matrix(plans), slices).toarray()
    down, up = steps / steps.sum(axis=1, keepdims=True), steps / steps.sum(axis=2, keepdims=True)
    expected = down[0].T @ values[slices[0]] + up[1] @ up[2] @ values[slices[3]]
    np.testing.assert_allclose(found[slices[1]], expected)
    np.testing.assert_allclose(found[known], values[known])


@pytest.mark.slow
def test_the_layout_keeps_neighbours_and_parts_clusters(monkeypatch):
    from sklearn.manifold import trustworthiness
    from sklearn.metrics import silhouette_score

    monkeypatch.setattr(layout, "_LAID_OUT", 600)
    rng, cluster = np.random.default_rng(0), np.arange(1200) // 150
    z = 2.5 * rng.normal(size=(8, 12))[cluster] + rng.normal(size=(1200, 12))
    xy = layout.umap(z, rng)
    assert trustworthiness(z, xy, n_neighbors=15) > 0.95
    assert silhouette_score(xy, cluster) > 0.7
