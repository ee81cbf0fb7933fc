"""The decoder from a spot's code to log expression. Fitting needs torch; decoding needs only NumPy."""

from dataclasses import dataclass

import numpy as np
from scipy import linalg, sparse

from stkit._core.pca import principal_axes
from stkit._core.rows import log_normalize, row_sums, with_data
from stkit._core.sampling import sample
from stkit._core.threads import blocks, one_torch_thread
from stkit.embedding.graph import GRAPH_SPOTS

_OWN_COMPONENTS = 20
_HIDDEN = 32


@dataclass(frozen=True)
class Decoder:
    """max(0, [code, PReLU(code · hidden), 1] · output), where `hidden` has its biases in the last row."""

    hidden: np.ndarray
    slope: float
    output: np.ndarray

    def __call__(self, code: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Denoised log1p counts per 10,000, for columns `genes`."""
        result, weights = np.empty((len(code), len(genes)), np.float32), self.output[:, genes]
        for part in blocks(len(code), 8192):
            np.maximum(_layer(code[part], self.hidden, self.slope) @ weights, 0, out=result[part])
        return result


def _layer(code: np.ndarray, hidden: np.ndarray, slope: float) -> np.ndarray:
    inner = code[:, : len(hidden) - 1] @ hidden[:-1] + hidden[-1]
    return np.c_[code, np.where(inner > 0, inner, inner * np.float32(slope)), np.ones(len(code), np.float32)]


def halves(
    counts: sparse.csr_matrix, rng: np.random.Generator
) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Deal each count to one of two halves at random. A fraction goes to one half whole."""
    fraction, whole = np.modf(counts.data)
    first = rng.binomial(whole.astype(np.int64), 0.5).astype(np.float32)
    if fraction.any():
        first += fraction * (rng.random(counts.nnz) < 0.5)
    parts = with_data(counts, first).copy(), with_data(counts, counts.data - first).copy()
    for part in parts:
        part.eliminate_zeros()
    return parts


def fit_decoder(
    counts: sparse.csr_matrix, z: np.ndarray, rng: np.random.Generator
) -> tuple[Decoder, np.ndarray]:
    """A decoder for every gene, and each spot's code: its embedding, its depth and its own components."""
    code = np.c_[z, np.log1p(row_sums(counts))]
    code = ((code - code.mean(axis=0)) / np.maximum(code.std(axis=0), 1e-6)).astype(np.float32)
    rows, everyone = sample(len(z), GRAPH_SPOTS, rng), log_normalize(counts)
    x = everyone[rows]
    basis = linalg.orth(np.c_[code[rows], np.ones(len(rows), np.float32)], 1e-4)
    # The hidden layer learns from a summary of expression, so its cost does not grow with the genes.
    summary = x @ np.linalg.svd(x.T @ basis, full_matrices=False)[0]
    hidden, slope = _train_hidden(code[rows], summary - summary.mean(axis=0), rng)

    layer = _layer(code[rows], hidden, slope)[:, :-1]
    centre, mean = layer.mean(axis=0), np.asarray(x.mean(axis=0)).ravel()
    basis, sizes, turn = np.linalg.svd(layer - centre, full_matrices=False)
    rank = int((sizes > max(1e-3 * sizes[0], 1e-3)).sum())
    basis = basis[:, :rank]
    effects = (x.T @ basis).T
    left = np.bincount(x.indices, x.data**2, x.shape[1]) - len(rows) * mean**2 - (effects**2).sum(axis=0)
    noise = np.sqrt(np.maximum(left / max(len(rows) - rank - 1, 1), 1e-6))
    weights = (turn[:rank].T / sizes[:rank]) @ (_shrink(effects / noise) * noise)
    weights = np.vstack([weights, mean - centre @ weights])

    # What the embedding leaves out, such as a cell's type, is kept as far as two halves of the counts agree.
    basis = np.c_[basis, np.full(len(rows), len(rows) ** -0.5, np.float32)]
    first, second = (log_normalize(half) for half in halves(counts[rows], rng))
    axes = principal_axes(first, basis, _OWN_COMPONENTS, rng)
    a, b = (scores - basis @ (basis.T @ scores) for scores in (first @ axes, second @ axes))
    agreement = np.clip((a * b).sum(axis=0) / ((a * a).sum(axis=0) + 1e-6), 0, 1)
    own = (axes * (2 * agreement / (1 + agreement))).T  # Spearman–Brown, from half depth to full
    output = np.insert(weights - weights @ axes @ own, [code.shape[1]], own, axis=0)
    return Decoder(hidden, slope, output.astype(np.float32)), np.c_[code, everyone @ axes]


def _shrink(scores: np.ndarray) -> np.ndarray:
    """Posterior means of unit-noise scores whose prior variance is a direction's size times a gene's."""
    turn = np.linalg.svd(scores, full_matrices=False)[0]
    scores = turn.T @ scores
    excess = scores**2 - 1
    direction, gene = np.maximum(excess.mean(axis=1, keepdims=True), 1e-6), np.ones(scores.shape[1])
    for _ in range(3):
        weight = direction / (1 + direction * gene) ** 2
        gene = np.maximum((weight * excess).sum(axis=0) / ((weight * direction).sum(axis=0) + 1e-12), 0.05)
    return turn @ (scores * (1 - 1 / (1 + direction * gene)))


@one_torch_thread()
def _train_hidden(code: np.ndarray, target: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, float]:
    """Fit a perceptron by Adam, and return its hidden layer and PReLU slope."""
    import torch

    x, y = torch.from_numpy(code), torch.from_numpy(target / np.float32(max(target.std(), 1e-6)))
    shapes = (code.shape[1] + 1, _HIDDEN), (_HIDDEN + 1, target.shape[1])
    hidden, output = (
        torch.from_numpy(rng.standard_normal(shape, np.float32) / shape[0] ** 0.5) for shape in shapes
    )
    slope = torch.tensor([0.25])
    optimiser = torch.optim.Adam(
        [part.requires_grad_() for part in (hidden, output, slope)], 0.01, fused=True
    )
    for batch in torch.from_numpy(rng.integers(len(x), size=(300, 256))):
        optimiser.zero_grad()
        guess = torch.prelu(x[batch] @ hidden[:-1] + hidden[-1], slope) @ output[:-1] + output[-1]
        (guess - y[batch]).square().mean().backward()
        optimiser.step()
    return hidden.detach().numpy(), slope.item()
