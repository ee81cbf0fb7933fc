"""Each part of the method against a slow, literal reading of its definition."""

import igraph
import numpy as np
import pytest
import torch
from scipy import sparse
from scipy.spatial import Voronoi
from scipy.spatial.distance import cdist
from sklearn.manifold import trustworthiness
from sklearn.metrics import adjusted_rand_score, silhouette_score
from sklearn.mixture import GaussianMixture
from torch_geometric.nn import GCNConv

from stkit._core.neighbours import spatial_neighbours
from stkit._core.pca import principal_axes
from stkit.domains import clustering
from stkit.embedding import decoder, graph, layout, losses, smoothing, views
from stkit.embedding.encoder import Batch, Network
from stkit.embedding.settings import PRESETS


def blobs(rng, sizes, dimensions=6, spread=5):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    centres = spread * rng.normal(size=(len(sizes), dimensions))
    return centres[labels] + rng.normal(size=(len(labels), dimensions)), labels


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
    start, end = graph.spatial_graph(xy, slices).nonzero()
    assert len(start) > 600 and (start % 2 == end % 2).all()
    assert (spatial_neighbours(xy, slices, 6) % 2 == np.arange(160)[:, None] % 2).all()


def test_strengths_sum_to_modularity_and_views_follow_them():
    rng = np.random.default_rng(0)
    rows, x = np.arange(300), rng.random((300, 5)) * [1, 2, 4, 8, 0]
    adjacency = graph.spatial_graph(rng.random((300, 2)), [rows])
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
    for found, d in zip(graph.mutual_neighbours(a, b, 3), (cdist(a, b), cdist(b, a)), strict=True):
        mutual = (d.argsort(1).argsort(1) < 3) & (d.argsort(0).argsort(0) < 3)
        rows = np.flatnonzero(mutual.any(axis=1))
        np.testing.assert_array_equal(found, [rows, np.where(mutual, d, np.inf).argmin(axis=1)[rows]])


@pytest.mark.parametrize("dropped", [0, 0.5])
def test_a_batch_equals_two_whole_graph_convolutions(dropped):
    rng = np.random.default_rng(0)
    adjacency = graph.spatial_graph(rng.random((400, 2)), [np.arange(400)])
    adjacency.data = np.where(rng.random(adjacency.nnz) < dropped, 1, 2).astype(np.float32)  # 2 is kept
    x, spots = rng.random((400, 9), np.float32), np.array([7, 300, 7, 12])
    network = Network(9, PRESETS["paper"])
    first, second = GCNConv(9, 100), GCNConv(100, 50)
    first.lin.weight.data, second.lin.weight.data = network.first.weight.data, network.second.lin.weight.data
    edges = torch.tensor(np.array((adjacency == 2).nonzero()[::-1]), dtype=torch.long)
    expected = network.activation(second(network.activation(first(torch.tensor(x), edges)), edges))

    batch = Batch(spots, sparse.csr_matrix(x), adjacency + sparse.identity(400, format="csr"), "cpu")
    assert len(batch.nodes) < 100
    torch.testing.assert_close(network(batch, kept=batch.keeping == 2), expected[spots])


def test_losses_match_their_formulas():
    rng = np.random.default_rng(0)
    p, q, xy, s = rng.normal(size=(9, 4)), rng.normal(size=(9, 4)), rng.random((9, 2)), rng.random(9)

    def one_way(p, q):
        across, within = (np.exp((1 - cdist(p, other, "cosine") + s + s[:, None]) / 0.6) for other in (q, p))
        return -np.log(across.diagonal() / (across.sum(1) + within.sum(1) - within.diagonal())).mean()

    found = losses.info_nce(*map(torch.tensor, (p, q, s)), 0.6)
    assert found.item() == pytest.approx((one_way(p, q) + one_way(q, p)) / 2)
    rho, delta = cdist(xy, xy), cdist(p, p)
    found = losses.spatial_constraint(torch.tensor(p), torch.tensor(xy))
    assert found.item() == pytest.approx((rho / rho.max() * (1 - delta / delta.max())).mean())
    same = torch.ones(5, 3, requires_grad=True)
    losses.spatial_constraint(same, None).backward()
    assert same.grad.isfinite().all()


def test_em_reaches_the_optimum_of_scikit_learns_tied_mixture():
    z = np.random.default_rng(0).normal(size=(600, 3)) + np.repeat(2.5 * np.eye(3), [300, 200, 100], axis=0)
    start = z[[0, 300, 500]]
    ours = clustering.fit_mixture(z, clustering.Mixture(np.ones(3) / 3, start, np.eye(3)), 500, ridge=0)
    theirs = GaussianMixture(
        3, covariance_type="tied", means_init=start, tol=1e-6, max_iter=500, random_state=0
    ).fit(z)
    np.testing.assert_allclose(ours.means, theirs.means_, atol=0.03)
    assert ours.likelihood - 1.5 * np.log(2 * np.pi) == pytest.approx(theirs.score(z), abs=1e-3)


@pytest.mark.parametrize("sizes", [[900], [500, 400], [400, 400, 300, 20], [150] * 7])
def test_the_mixture_finds_how_many_clusters_there_are(sizes):
    rng = np.random.default_rng(len(sizes))
    z, labels = blobs(rng, sizes, 10)
    assert adjusted_rand_score(labels, clustering.mixture_clusters(z @ rng.normal(size=(10, 10)), rng)) == 1


@pytest.mark.parametrize("method", ["leiden", "louvain"])
def test_graph_clusters_reach_any_number_and_extend_beyond_the_sample(method, monkeypatch):
    monkeypatch.setattr(clustering, "GRAPH_SPOTS", 400)
    rng = np.random.default_rng(0)
    z, labels = blobs(rng, [300] * 4)
    found = {n: clustering.graph_clusters(z, rng, n, method=method) for n in (2, 4, 9)}
    assert [len(set(own)) for own in found.values()] == [2, 4, 9]
    assert adjusted_rand_score(labels, found[4]) == 1


def test_noisier_slices_get_wider_neighbourhoods():
    rng = np.random.default_rng(0)
    xy = rng.random((2000, 2))
    signal, noise = np.sin(12 * xy), rng.normal(size=(2000, 2))
    (narrow, clear), (wide, faint) = (
        smoothing.best_size(xy, signal + level * noise, np.ones(2000), rng) for level in (0.1, 2)
    )
    assert narrow <= 10 and wide >= 20
    assert (clear, faint) == pytest.approx((0.5 / 0.51, 0.5 / 4.5), abs=0.04)
    assert smoothing.regional(xy, noise, rng) is noise


def test_principal_axes_match_an_exact_svd():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4)) * [9, 7, 5, 3] @ rng.normal(size=(4, 60)) + rng.normal(5, 1, (300, 60))
    axes = principal_axes(sparse.csr_matrix(x), np.full((300, 1), 300**-0.5), 4, rng)
    exact = np.linalg.svd(x - x.mean(axis=0))[2][:4]
    np.testing.assert_allclose(abs(exact @ axes), np.eye(4), atol=1e-3)


def test_halves_add_up_and_are_independent():
    rng = np.random.default_rng(0)
    counts = sparse.csr_matrix(rng.poisson(3, (200, 100)), dtype=np.float32)
    first, second = (half.toarray().ravel() for half in decoder.halves(counts, rng))
    np.testing.assert_array_equal(first + second, counts.toarray().ravel())
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.03 and first.mean() == pytest.approx(1.5, abs=0.03)


def test_the_layout_keeps_neighbours_and_parts_clusters(monkeypatch):
    monkeypatch.setattr(layout, "_LAID_OUT", 600)
    rng = np.random.default_rng(0)
    z, labels = blobs(rng, [150] * 8, 12, 2.5)
    xy = layout.umap(z, rng)
    assert trustworthiness(z, xy, n_neighbors=15) > 0.95
    assert silhouette_score(xy, labels) > 0.7
