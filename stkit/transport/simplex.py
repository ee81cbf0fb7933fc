"""Exact transport on a sparse support, by a network simplex that can start from an earlier plan.

Conditional gradient solves a run of nearly equal problems, and POT's sparse `emd` always starts cold. On a Visium pair
it takes 0.66 s against 0.14 s, and 3.7 s more to import, so it serves as this solver's oracle in the tests.
"""

import numpy as np

from stkit._core.jit import jit
from stkit.errors import SolverError

_PIVOTS_PER_NODE = 5_000


def transport(
    rows: np.ndarray,
    columns: np.ndarray,
    costs: np.ndarray,
    supply: np.ndarray,
    demand: np.ndarray,
    guess: np.ndarray,
    tolerance: float = 1e-9,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise Σ costs · flows over the arcs (rows, columns), with the given row and column sums.

    `guess` marks the arcs of any earlier plan; it affects only the speed. The result costs at most `tolerance`
    for each unit of mass above the optimum.

    Returns the flows and the columns' dual prices. Raises `SolverError` unless that optimum was reached.
    """
    if not np.isfinite(costs).all():
        raise SolverError("A transport cost is not finite. Look for extreme expression or positions.")
    n_rows, mass = len(supply), supply.sum()
    # Whole units of mass keep every pivot exact, so that ties cannot make the method cycle.
    unit = mass / 2**52
    balance = np.rint(np.concatenate([supply, -demand * (mass / demand.sum())]) / unit).astype(np.int64)
    balance[np.argmax(balance)] -= balance.sum()
    costs = costs.astype(np.float64) - costs.min()
    graph = rows.astype(np.int32), (columns + n_rows).astype(np.int32), costs  # tails, heads and costs
    penalty = (costs.max() + tolerance) * min(len(balance), 1000)
    tree = _first_tree(graph, np.flatnonzero(guess), balance, penalty)
    _, arc, flow, _, potential = tree
    tolerance = max(tolerance, 1e-14 * penalty)
    if not _pivot(graph, tree, tolerance, _PIVOTS_PER_NODE * len(balance)):
        raise SolverError("The transport solver reached its limit of steps without an optimum.")
    real = arc >= 0
    if flow[~real].sum() * unit > 1e-9 * mass:
        raise SolverError("The transport problem has no feasible plan on its support.")
    flows = np.zeros(len(costs))
    flows[arc[real]] = np.where(flow[real] > len(balance), flow[real] * unit, 0)  # less is rounding
    return flows, potential[n_rows:-1]


@jit()
def _first_tree(graph: tuple, guessed: np.ndarray, balance: np.ndarray, penalty: float) -> tuple:
    """A strongly feasible spanning tree: guessed arcs where they can carry their subtree, else arcs to a root."""
    (tails, heads, costs), root = graph, len(balance)
    # Leaves are peeled off the guess. The XOR of a node's arcs names the last one left.
    degree = np.zeros(root, np.int32)
    last_arc = np.zeros(root, np.int64)
    for e in guessed:
        for node in (tails[e], heads[e]):
            degree[node] += 1
            last_arc[node] ^= e
    parent = np.full(root + 1, root, np.int32)
    arc = np.full(root + 1, -1, np.int32)
    net = np.append(balance, 0)
    peeled = np.empty(root, np.int32)
    n_peeled = 0
    for start in range(root):
        node = start
        while degree[node] == 1:
            e = last_arc[node]
            other = tails[e] + heads[e] - node
            degree[node] = 0
            degree[other] -= 1
            last_arc[other] ^= e
            if (net[node] >= 0) == (tails[e] == node):
                parent[node], arc[node] = other, e
                net[other] += net[node]
                peeled[n_peeled] = node
                n_peeled += 1
            node = other
    upward = net >= 0
    potential = np.where(upward, 0.0, penalty)
    for node in peeled[:n_peeled][::-1]:
        potential[node] = potential[parent[node]] + (-costs[arc[node]] if upward[node] else costs[arc[node]])
    return parent, arc, np.abs(net), upward, potential


@jit()
def _pivot(graph: tuple, tree: tuple, tolerance: float, limit: int) -> bool:
    """Pivot in place until no arc improves the plan. Each node holds the arc to its parent."""
    tails, heads, costs = graph
    parent, arc, flow, upward, potential = tree
    root = len(parent) - 1
    # The tree in preorder: a subtree is `size` nodes along `after`, ending at `last`.
    size = np.ones(root + 1, np.int32)
    after = np.full(root + 1, root, np.int32)
    before = np.full(root + 1, root, np.int32)
    last = np.arange(root + 1, dtype=np.int32)
    waiting = np.zeros(root + 1, np.int32)
    for node in range(root):
        waiting[parent[node]] += 1
    for start in range(root):
        node = start
        while node != root and waiting[node] == 0:
            waiting[node] = -1
            above = parent[node]
            after[last[above]], before[node] = node, last[above]
            last[above] = last[node]
            size[above] += size[node]
            waiting[above] -= 1
            node = above
    after[last[root]], before[root] = root, last[root]

    n_arcs = len(costs)
    block = max(int(1.5 * np.sqrt(n_arcs)), 16)
    cursor = 0
    stem = np.empty(root + 1, np.int32)
    for _ in range(limit):
        entering, gain, scanned = -1, -tolerance, 0
        while entering < 0 and scanned < n_arcs:
            stop = min(cursor + block, n_arcs)
            for e in range(np.uint64(cursor), np.uint64(stop)):
                reduced = costs[e] + potential[np.uint32(tails[e])] - potential[np.uint32(heads[e])]
                if reduced < gain:
                    entering, gain = np.int64(e), reduced  # type: ignore[assignment]
            scanned += stop - cursor
            cursor = stop % n_arcs
        if entering < 0:
            return True

        # Climb to the apex of the cycle. Among equal blocking arcs the last from the apex leaves.
        tail, head = tails[entering], heads[entering]
        left, right = tail, head
        left_least = right_least = np.int64(2**62)
        left_node = right_node = root
        while left != right:
            if size[left] < size[right]:
                if upward[left] and flow[left] < left_least:
                    left_least, left_node = flow[left], left
                left = parent[left]
            else:
                if not upward[right] and flow[right] <= right_least:
                    right_least, right_node = flow[right], right
                right = parent[right]
        apex = left
        on_head_side = right_least <= left_least
        amount = min(left_least, right_least)
        leaving, inner, outer = (right_node, head, tail) if on_head_side else (left_node, tail, head)
        moved = size[leaving]
        push = amount if on_head_side else -amount

        # Cut the subtree under the leaving arc out of the order.
        previous, old_last = before[leaving], last[leaving]
        after[previous], before[after[old_last]] = after[old_last], previous
        node = parent[leaving]
        while node != apex:
            flow[node] += push if upward[node] else -push
            size[node] -= moved
            node = parent[node]
        node = parent[leaving]
        while last[node] == old_last:
            last[node] = previous
            node = parent[node]

        # Re-root it at the entering arc: each node of the stem follows with what is left of its subtree.
        n_stem = 1
        stem[0] = inner
        while stem[n_stem - 1] != leaving:
            stem[n_stem] = parent[stem[n_stem - 1]]
            n_stem += 1
        end = last[inner]
        ahead, behind = before[inner], after[end]
        for position in range(1, n_stem):
            node, child = stem[position], stem[position - 1]
            next_ahead = before[node]
            next_behind = behind if last[node] == last[child] else after[last[node]]
            after[end], before[node] = node, end
            end = ahead
            if last[node] != last[child]:
                after[end], before[behind] = behind, end
                end = last[node]
            ahead, behind = next_ahead, next_behind
        for position in range(n_stem - 1, 0, -1):
            node, child = stem[position], stem[position - 1]
            flow[node] = flow[child] + (push if upward[child] else -push)
            parent[node], arc[node], upward[node] = child, arc[child], not upward[child]
            size[node], last[node] = moved - size[child], end
        parent[inner], arc[inner], upward[inner], flow[inner] = outer, entering, not on_head_side, amount
        size[inner], last[inner] = moved, end

        # Hang it from the other end of the entering arc.
        after[end], before[after[outer]] = after[outer], end
        after[outer], before[inner] = inner, outer
        node = outer
        while last[node] == outer:
            last[node] = end
            node = parent[node]
        node = outer
        while node != apex:
            flow[node] += -push if upward[node] else push
            size[node] += moved
            node = parent[node]

        # Prices matter only up to a constant, so shift whichever side is smaller.
        shift = gain if on_head_side else -gain
        node = inner
        if 2 * moved > root:
            node, moved, shift = after[end], root + 1 - moved, -shift
        for _step in range(moved):
            potential[np.uint32(node)] += shift
            node = after[np.uint32(node)]
    return False
