"""The decoder from a spot's code to its log expression: a perceptron whose output layer is solved exactly."""

from dataclasses import dataclass

import numpy as np
from scipy import sparse

from stkit._core.pca import principal_axes
from stkit._core.rows import log_normalize, with_data
from stkit._core.sampling import sample
from stkit._core.threads import blocks, one_blas_thread, spread

_FITTED_SPOTS = 20_000
_SPLIT_SPOTS = 6000  # whose counts are halved, to find what is reliably a spot's own
_OWN_COMPONENTS = 20
_RELIABLE = 0.05  # least correlation between halves of a component that is worth a pass over all counts
_HIDDEN = 32


@dataclass(frozen=True)
class Decoder:
    """max(0, [code, PReLU(code · hidden), 1] · output), where `hidden` has its biases in the last row."""

    hidden: np.ndarray
    slope: float
    output: np.ndarray

    @one_blas_thread
    def __call__(self, code: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Denoised log1p counts per 10,000, for columns `genes`."""
        result, weights = np.empty((len(code), len(genes)), np.float32), self.output[:, genes]
        for part in blocks(len(code), 8192):
            np.maximum(
                _layer(code[part], self.hidden, self.slope) @ weights[:-1] + weights[-1], 0, out=result[part]
            )
        return result


def _layer(code: np.ndarray, hidden: np.ndarray, slope: float) -> np.ndarray:
    inner = code[:, : len(hidden) - 1] @ hidden[:-1] + hidden[-1]
    return np.c_[code, np.where(inner > 0, inner, inner * np.float32(slope))]


def halves(
    counts: sparse.csr_matrix, rng: np.random.Generator
) -> tuple[sparse.csr_matrix, sparse.csr_matrix]:
    """Deal each count to one of two halves at random. A fraction goes to one half whole."""
    whole = np.floor(counts.data)
    fraction, many = counts.data - whole, np.flatnonzero(whole > 32)
    # Counting random bits is ten times faster than rng.binomial.
    bits = rng.integers(2**32, size=counts.nnz, dtype=np.uint32)
    first = np.bitwise_count(bits >> (32 - whole.clip(max=32)).astype(np.uint32)).astype(np.float32)
    first[many] = rng.binomial(whole[many].astype(np.int64), 0.5)
    if fraction.any():
        first += fraction * (rng.random(counts.nnz) < 0.5)
    parts = with_data(counts, first).copy(), with_data(counts, counts.data - first).copy()
    for part in parts:
        part.eliminate_zeros()
    return parts


@one_blas_thread
def fit_decoder(
    counts: sparse.csr_matrix,
    z: np.ndarray,
    measured: np.ndarray,
    panel: np.ndarray,
    rng: np.random.Generator,
) -> tuple[Decoder, np.ndarray]:
    """A decoder for every gene, and each spot's code: its embedding, its depth and its own components.

    `measured` is panels × genes, and `panel` has each spot's row of it. A gene is fitted where it was measured.
    """
    common = np.asarray(measured.all(axis=0))
    # With several panels, the depth over their common genes tells how a spot's own total scales its values.
    depths = counts @ np.float32(np.c_[np.ones(len(common)), common][:, : min(len(measured), 2)])
    code = np.c_[z, np.log1p(depths)].astype(np.float32, copy=False)
    code -= code.mean(axis=0, dtype=float)
    code /= np.maximum(np.sqrt(np.einsum("ij,ij->j", code, code) / len(code)), 1e-6)
    rows = sample(len(z), _FITTED_SPOTS, rng)
    x, few = log_normalize(counts[rows]), sample(len(rows), _SPLIT_SPOTS, rng)
    hidden = _hidden_layer(code[rows[few]], x[few][:, common], rng)
    layer = _layer(code[rows], hidden, 0)
    weights = _regress(layer, x, measured, panel[rows])
    axes, reliability = _own_axes(counts[rows[few]], layer[few], common, rng)

    def own_scores(part: slice) -> np.ndarray:
        return log_normalize(counts[part]) @ axes

    own = (axes * reliability).T
    output = np.insert(weights - weights @ axes @ own, [code.shape[1]], own, axis=0)
    if len(own):
        code = np.c_[code, np.vstack(spread(own_scores, blocks(len(code), 8192)))]
    return Decoder(hidden, 0.0, output.astype(np.float32)), code


def _hidden_layer(code: np.ndarray, x: sparse.csr_matrix, rng: np.random.Generator) -> np.ndarray:
    """Random ReLU units, each bent at one spot, that favour the columns of `code` that explain most.

    Training them predicted held-out counts no better on four tissues, and needs torch.
    """
    explained = ((x.T @ (code - code.mean(axis=0))) ** 2).sum(axis=0)
    weights = rng.standard_normal((code.shape[1], _HIDDEN)) * explained[:, None]
    weights /= np.maximum((code @ weights).std(axis=0), 1e-6 * explained.max() + 1e-30)
    biases = -(rng.choice(code, _HIDDEN) * weights.T).sum(axis=1)
    return np.vstack([weights, biases]).astype(np.float32)


def _whitening(layer: np.ndarray) -> np.ndarray:
    """The map that makes the centred columns of `layer` orthonormal, without those that hardly vary."""
    centred = layer - layer.mean(axis=0, dtype=float)
    squares, axes = np.linalg.eigh(centred.T @ centred)
    kept = squares > 1e-6 * max(squares[-1], 1)
    return axes[:, kept] / np.sqrt(squares[kept])


def _regress(layer: np.ndarray, x: sparse.csr_matrix, measured: np.ndarray, panel: np.ndarray) -> np.ndarray:
    """Each gene's shrunken least-squares weights on `layer`, with its intercept in the last row."""
    centre, whitening = layer.mean(axis=0), _whitening(layer)
    basis = np.c_[(layer - centre) @ whitening, np.ones(len(layer))]
    products, rank = (x.T @ basis.astype(np.float32)).T.astype(float), whitening.shape[1]
    grams = np.stack([basis[panel == number].T @ basis[panel == number] for number in range(len(measured))])
    # Genes that the same panels measured share their normal equations. Elsewhere they are zero, and add nothing.
    patterns, pattern = np.unique(measured, axis=1, return_inverse=True)
    effects, middles, n = np.empty_like(products[:-1]), np.empty_like(products[:-1]), np.empty(x.shape[1])
    for number, panels in enumerate(patterns.T):
        genes, gram = pattern.ravel() == number, grams[panels].sum(axis=0)
        n[genes] = count = max(gram[-1, -1], 1)
        middles[:, genes] = middle = gram[:-1, -1:] / count
        products[:-1, genes] -= middle * products[-1, genes]
        scatter = gram[:-1, :-1] - count * middle @ middle.T + 1e-3 * np.eye(rank)
        effects[:, genes] = np.linalg.solve(scatter, products[:-1, genes])
    mean, squares = products[-1] / n, np.ones(len(layer), np.float32) @ with_data(x, x.data**2)
    residual = squares - n * mean**2 - (effects * products[:-1]).sum(axis=0)
    errors = np.sqrt(np.maximum(residual / np.maximum(n - rank - 1, 1), 1e-6) * len(layer) / n)
    effects = _shrink(effects / errors) * errors
    weights = whitening @ effects
    return np.vstack([weights, mean - (middles * effects).sum(axis=0) - centre @ weights])


def _own_axes(
    counts: sparse.csr_matrix, layer: np.ndarray, genes: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Axes, among `genes`, of what `layer` leaves out, such as a cell's type, and the reliability of each."""
    basis = np.c_[(layer - layer.mean(axis=0)) @ _whitening(layer), np.full(len(layer), len(layer) ** -0.5)]
    basis = basis.astype(np.float32)
    first, second = (log_normalize(half) for half in halves(counts, rng))
    first.data *= genes[first.indices]
    axes = principal_axes(first, basis, _OWN_COMPONENTS, rng) * genes[:, None]
    a, b = (scores - basis @ (basis.T @ scores) for scores in (first @ axes, second @ axes))
    agreement = np.clip((a * b).sum(axis=0) / ((a * a).sum(axis=0) + 1e-6), 0, 1)
    kept = agreement > _RELIABLE
    return axes[:, kept], (2 * agreement / (1 + agreement))[kept]  # Spearman–Brown, from half depth to full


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
