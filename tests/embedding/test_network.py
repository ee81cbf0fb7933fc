"""The network against whole-graph convolutions and its losses' formulas, and its training."""

import random

import numpy as np
import pytest
from scipy import sparse
from scipy.spatial.distance import cdist
from threadpoolctl import threadpool_limits

from stkit import InputError, tl
from stkit.datasets import layered_tissue
from stkit.embedding import graph
from stkit.embedding.settings import PRESETS
from tests.embedding.awkward import AWKWARD, awkward

pytestmark = pytest.mark.slow


@pytest.fixture
def torch():
    """Imported here, so that collecting the quick tests does not wait for it."""
    import torch

    return torch


def small(**options):
    return layered_tissue(**{"n_slices": 2, "n_spots": 300, "n_genes": 40} | options)


@pytest.mark.parametrize("dropped", [0, 0.5])
def test_a_batch_equals_two_whole_graph_convolutions(torch, dropped):
    if not hasattr(torch.jit, "script"):
        pytest.skip("torch-geometric needs TorchScript, which this torch lacks")
    from torch_geometric.nn import GCNConv

    from stkit.embedding.encoder import Batch, Network

    rng = np.random.default_rng(0)
    adjacency = graph.alpha_graph(rng.random((400, 2)), [np.arange(400)])
    adjacency.data = np.where(rng.random(adjacency.nnz) < dropped, 1, 2).astype(np.float32)  # 2 is kept
    x, spots = rng.random((400, 9), np.float32), np.array([7, 300, 7, 12])
    network = Network(9, PRESETS["paper"])
    first, second = GCNConv(9, 100), GCNConv(100, 50)
    first.lin.weight.data, second.lin.weight.data = network.first.weight.data, network.second.weight.data
    edges = torch.tensor(np.array((adjacency == 2).nonzero()[::-1]), dtype=torch.long)
    expected = network.activation(second(network.activation(first(torch.tensor(x), edges)), edges))

    batch = Batch(spots, sparse.csr_matrix(x), adjacency + sparse.identity(400, format="csr"), "cpu")
    assert len(batch.nodes) < 100
    torch.testing.assert_close(network(batch, kept=batch.keeping == 2), expected[spots])


def test_losses_match_their_formulas(torch):
    from stkit.embedding import losses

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


def test_training_repeats_on_any_number_of_threads_and_keeps_global_state(torch):
    adata, states, before = (
        small(n_spots=1000),
        (torch.get_rng_state(), random.getstate()),
        torch.get_num_threads(),
    )
    for threads in (1, 2):
        with threadpool_limits(threads):
            torch.set_num_threads(threads)
            tl.embed(adata, steps=10, key_added=str(threads))
            assert torch.get_num_threads() == threads
    torch.set_num_threads(before)
    np.testing.assert_array_equal(adata.obsm["1"], adata.obsm["2"])
    assert torch.equal(states[0], torch.get_rng_state()) and states[1] == random.getstate()


@pytest.mark.parametrize(
    "change",
    [
        {"communities": "none"},
        {"communities": "expression"},
        {"communities": "embedding", "first_stage_steps": 5},
        {"contrastive_weight": 0},
        {"spatial_weight": 5},
        {"triplet_weight": 0},
        {"reconstruction_weight": 0},
    ],
)
def test_every_part_reaches_the_result(change):
    adata = small()
    tl.embed(adata, steps=8)
    tl.embed(adata, steps=8, key_added="changed", **change)
    assert 1e-4 < abs(adata.obsm["changed"] - adata.obsm["X_tacos"]).max() < np.inf


def test_the_papers_preset_learns_and_training_stops_early():
    adata = small(n_genes=100)
    tl.embed(adata, preset="paper", steps=75)
    loss = adata.uns["stkit"]["embeddings"]["X_tacos"]["loss"]
    assert adata.obsm["X_tacos"].shape[1] == 50 and (np.diff(loss) < 0).all()
    tl.embed(adata, learning_rate=1e-9, steps=5000, min_steps=0, patience=1, batch_size=16)
    assert adata.uns["stkit"]["embeddings"]["X_tacos"]["steps"] < 500


@pytest.mark.parametrize("case", AWKWARD)
@pytest.mark.parametrize("preset", ["default", "paper"])
def test_awkward_slices_are_trained_to_a_finite_result(case, preset):
    adata = awkward(case)
    tl.embed(adata, preset=preset, steps=2)
    assert np.isfinite(adata.obsm["X_tacos"]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stpes": 3}, "Did you mean 'steps'"),
        ({"preset": "papre"}, "Did you mean 'paper'"),
        ({"temperature": 0}, "temperature is 0"),
        ({"steps": 1.5}, "whole number"),
        ({"drop_rates": (0.1, 1)}, "two numbers"),
        ({"device": "abacus"}, "device 'abacus'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(InputError, match=message):
        tl.embed(small(), **options)
