"""Non-negative factorisation of sparse values, X ≈ WH, by multiplicative updates.

Only stored entries are visited, so WH never exists whole.
"""

from dataclasses import dataclass
from functools import reduce

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from scipy import sparse

from stkit._core.jit import jit
from stkit._core.rows import row_sums
from stkit._core.threads import blocks, spread

_TINY = np.float32(1e-12)
_LANES = 16  # float32 values in a cache line
_STRIDE = 1.8  # KL updates are raised to this power, which nearly halves the sweeps; 2 would diverge


@dataclass(frozen=True)
class Factors:
    """Spots × rank `weights` (W) and genes × rank `loadings` (H transposed), whose columns sum to 1."""

    weights: np.ndarray
    loadings: np.ndarray

    @classmethod
    def random(cls, values: sparse.csr_matrix, rank: int, rng: np.random.Generator) -> "Factors":
        """A start that shares each spot's total evenly among noisy copies of the mean profile."""
        mean = np.asarray(values.mean(axis=0)).T
        loadings = (mean * rng.uniform(0.5, 1.5, (len(mean), rank)) + _TINY).astype(np.float32)
        weights = np.tile(row_sums(values)[:, None] / rank + _TINY, rank).astype(np.float32)
        return cls(weights, loadings / loadings.sum(axis=0))


def factorise(
    values: sparse.csr_matrix,
    start: Factors,
    spot_weights: np.ndarray,
    *,
    kl: bool,
    sweeps: int,
    blend: sparse.csr_matrix | None = None,
) -> Factors:
    """Lower the generalised KL divergence from X to WH, or else the squared error, with rows weighted.

    Before each sweep, the spots × spots matrix `blend` mixes the rows of W, which keep their totals.
    """
    importance = (spot_weights / spot_weights.mean()).astype(np.float32)
    weights, loadings = start.weights, start.loadings
    for sweep in range(sweeps):
        if blend is not None:
            mixed = blend @ weights
            weights = mixed * (weights.sum(axis=1) / mixed.sum(axis=1))[:, None]
        if kl:
            stride = np.float32(_STRIDE if 0 < sweep < sweeps - 1 else 1)
            weights, shares = _kl_sweep(values, Factors(weights, loadings), importance, stride)
            loadings = loadings * (shares / (importance @ weights)) ** stride
        else:
            weights = _least_squares(weights, values @ loadings, loadings.T @ loadings)
            weighted = weights * importance[:, None]
            loadings = _least_squares(loadings, values.T @ weighted, weights.T @ weighted)
        loadings = np.maximum(loadings, _TINY)
        sizes = loadings.sum(axis=0)
        weights, loadings = weights * sizes, loadings / sizes
    return Factors(weights, loadings)


def _least_squares(factor: np.ndarray, products: np.ndarray, gram: np.ndarray) -> np.ndarray:
    """Updates are cheap beside `products`, so take several."""
    for _ in range(8):
        factor = np.maximum(factor * products / (factor @ gram), _TINY)
    return factor


def _kl_sweep(
    values: sparse.csr_matrix, start: Factors, importance: np.ndarray, stride: np.float32
) -> tuple[np.ndarray, np.ndarray]:
    """The updated W, and the numerator of H's update at it."""
    (n, rank), weights, loadings = start.weights.shape, _padded(start.weights), _padded(start.loadings)
    lanes = (0,) * weights.shape[1]  # a tuple's length is a constant to the compiler

    def sweep(part: slice) -> np.ndarray:
        rows = values.indptr[part.start : part.stop + 1], values.indices, values.data
        shares = _padded(np.zeros_like(loadings))
        _kl_rows(*rows, importance[part], weights[part], loadings, shares, stride, lanes)
        return shares

    n_parts = 1 if values.nnz < 2**17 else 2 if values.nnz < 2**21 else 8
    shares = reduce(np.add, spread(sweep, blocks(n, n // n_parts + 1)))
    return weights[:, :rank], shares[:, :rank]


def _padded(factor: np.ndarray) -> np.ndarray:
    """A copy with zeros added to each row, so that it fills whole cache lines."""
    n, rank = factor.shape
    width = rank + -rank % _LANES
    room = np.zeros(n * width + _LANES, np.float32)
    padded = room[-room.ctypes.data // 4 % _LANES :][: n * width].reshape(n, width)
    padded[:, :rank] = factor
    return padded


@intrinsic
def _add_scaled(typing, total, row, vectors, own, others, other, value, lanes):  # type: ignore[no-untyped-def]
    """total[row] += v · value / (v · others[other]), with v = vectors[own], in rows of len(lanes) float32.

    numba does not vectorise loops this short. Saying so in LLVM's terms makes a sweep several times faster.
    """
    single = ir.FloatType()
    vector, fast = ir.VectorType(single, len(lanes)), ("fast",)

    def build(context, builder, signature, arguments):  # type: ignore[no-untyped-def]
        def address(at: int) -> ir.Value:
            data = context.make_array(signature.args[at])(context, builder, arguments[at]).data
            return builder.gep(builder.bitcast(data, vector.as_pointer()), [arguments[at + 1]])

        so_far, v, u = (builder.load(address(at), align=4) for at in (0, 2, 4))
        add_up = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(single, [single, vector]),
            f"llvm.vector.reduce.fadd.v{len(lanes)}f32",
        )
        ratio = builder.fdiv(
            arguments[6], builder.call(add_up, [single(1e-30), builder.fmul(v, u)], fastmath=fast)
        )
        first = builder.insert_element(vector(None), ratio, ir.IntType(32)(0))
        ratios = builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), len(lanes))(None))
        builder.store(
            builder.fadd(so_far, builder.fmul(v, ratios, flags=fast), flags=fast), address(0), align=4
        )

    rows, index = types.float32[:, ::1], types.intp
    return types.void(rows, index, rows, index, rows, index, types.float32, lanes), build


@jit()
def _kl_rows(starts, genes, values, importance, weights, loadings, shares, stride, lanes):  # type: ignore[no-untyped-def]
    pull = np.empty((1, len(lanes)), np.float32)
    for row in range(len(weights)):
        entries = range(np.uint64(starts[row]), np.uint64(starts[row + 1]))
        pull[:] = 0
        for entry in entries:
            _add_scaled(pull, 0, loadings, genes[entry], weights, row, values[entry], lanes)
        for k in range(len(lanes)):
            weights[row, k] = max(weights[row, k] * pull[0, k] ** stride, _TINY)
        for entry in entries:
            gene = genes[entry]
            _add_scaled(shares, gene, weights, row, loadings, gene, importance[row] * values[entry], lanes)
