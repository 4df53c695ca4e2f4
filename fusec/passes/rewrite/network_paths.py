"""Paths for products of many operands, from cotengra's greedy trials and its annealing of their trees.

The search counts its moves and reads no clock, so that equal networks get equal paths.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from functools import lru_cache
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from fusec.passes.rewrite.paths import Einsum, Path
from fusec.support.caches import digest, load_bytes, store_bytes
from fusec.support.sources import source_digest

if TYPE_CHECKING:
    from cotengra import ContractionTree

# A cost is a number of multiply-adds. A cheaper network keeps its greedy path, and cotengra is not imported.
_WORTH_A_SEARCH = 1 << 26
# A move takes about 15 µs, so the usual moves take under a second, or as long as a few dozen calls on a CPU.
_COST_A_MOVE, _USUAL_MOVES = 1 << 12, 64_000
# Beyond those, the search takes a fraction of the time that one call takes on a GPU.
_COST_A_FURTHER_MOVE, _MOST_MOVES = 1 << 31, 2_000_000
_MOST_ROUNDS, _STARTS = 8, 4
# A sweep is a move at each step of the path. A greedy trial takes as long as a few, or many with cotengrust as long.
_USUAL_SWEEPS, _SWEEPS_A_START, _COMPILED_TRIALS = 40, 5, 12
# cotengra's own ranges are wider, and suit hundreds of trials. Most single trials at their ends are far worse.
_GREEDINESS = {"costmod": (0.5, 2.0), "temperature": (0.01, 0.3)}
_TEMPERATURES, _HOTTEST, _COLDEST = 10, 0.5, 0.1
_SUBTREE_LEAVES, _SUBTREES, _SLICES_A_CUT = 6, 20, 4


class Found(NamedTuple):
    path: Path
    sliced: tuple[int, ...] = ()
    """The labels that the path is made to have sliced."""


@lru_cache(maxsize=256)
def network_path(einsum: Einsum, element_cost: int, largest: int | None, effort: float = 1) -> Found:
    """A path of little cost, in which each element of an intermediate counts as so many multiply-adds.

    With `largest`, it is for slices whose intermediates have at most so many elements. `effort` scales the usual moves.
    """
    from opt_einsum.path_random import ssa_path_compute_cost
    from opt_einsum.paths import ssa_greedy_optimize, ssa_to_linear

    network = list(einsum.inputs), einsum.output, dict(enumerate(einsum.sizes))
    steps = ssa_greedy_optimize(*network)
    greedy = tuple(map(tuple, ssa_to_linear(steps)))
    if largest is None and ssa_path_compute_cost(steps, *network)[0] < _WORTH_A_SEARCH:
        return Found(greedy)
    key = digest("path", source_digest(), einsum.name, repr((einsum.sizes, element_cost, largest, effort)))
    search = _Search(einsum, element_cost, int(effort * _USUAL_MOVES))
    if largest is None:
        return _kept(key, lambda: search.whole(greedy))
    return _kept(key, lambda: search.sliced(network_path(einsum, element_cost, None, effort).path, largest))


def _kept(key: str, search: Callable[[], Found]) -> Found:
    """Later runs and the workers find on disk what one process has searched for."""
    if not (stored := load_bytes(key)):
        store_bytes(key, stored := json.dumps(search()).encode())
    path, sliced = json.loads(stored)
    return Found(tuple(map(tuple, path)), tuple(sliced))


class _Search:
    def __init__(self, einsum: Einsum, element_cost: int, usual_moves: int) -> None:
        from opt_einsum import get_symbol

        self._labels = {get_symbol(label): label for label in range(len(einsum.sizes))}
        *inputs, output = (tuple(map(get_symbol, sorted(each))) for each in (*einsum.inputs, einsum.output))
        self._network = inputs, output, dict(zip(self._labels, einsum.sizes))
        self._operands, self._element_cost, self._usual_moves = len(inputs), element_cost, usual_moves
        self._objective = f"combo-{element_cost}"

    def whole(self, greedy: Path) -> Found:
        """Each round anneals the best of a few nearly greedy trees. They go on while the best tree's cost pays."""
        best, moves = self._tree(greedy), 0
        for seed in range(_MOST_ROUNDS):
            tree = min([self._start(seed * _STARTS + each) for each in range(_STARTS)], key=self._cost)
            tree = tree if seed else min(tree, best, key=self._cost)
            best = min(best, tree, key=self._cost)
            sweeps = min((self._moves_for(best) - moves) // self._operands, max(_USUAL_SWEEPS, moves // self._operands))
            best = min(best, self._annealed(tree, sweeps, seed), key=self._cost)
            moves += (sweeps + _STARTS * _SWEEPS_A_START) * self._operands
            if self._moves_for(best) - moves < _USUAL_SWEEPS // 2 * self._operands:
                break
        return self._found(best)

    def sliced(self, path: Path, largest: int) -> Found:
        """Slices a few indices at a time, and lets the tree adapt to each cut."""
        tree = self._tree(path)
        while tree.max_size() > max(1, largest):
            tree.slice_(target_slices=_SLICES_A_CUT, minimize=self._objective, seed=0)
            self._reconfigure(tree)
        return self._found(tree)

    def _tree(self, path: Path) -> ContractionTree:
        from cotengra import ContractionTree  # slow to import

        return ContractionTree.from_path(*self._network, path=path)

    def _start(self, seed: int) -> ContractionTree:
        from cotengra import RandomGreedyOptimizer

        trials = _COMPILED_TRIALS if find_spec("cotengrust") else 1
        return RandomGreedyOptimizer(trials, **_GREEDINESS, seed=seed, parallel=False).search(*self._network)

    def _annealed(self, tree: ContractionTree, sweeps: int, seed: int) -> ContractionTree:
        schedule = {"tstart": _HOTTEST, "tfinal": _COLDEST, "tsteps": _TEMPERATURES}
        each = max(1, sweeps // _TEMPERATURES)
        return self._reconfigure(tree.simulated_anneal(**schedule, numiter=each, minimize=self._objective, seed=seed))

    def _reconfigure(self, tree: ContractionTree) -> ContractionTree:
        """Gives the costliest subtrees their optimal order."""
        return tree.subtree_reconfigure_(_SUBTREE_LEAVES, maxiter=_SUBTREES, minimize=self._objective, seed=0)

    def _cost(self, tree: ContractionTree) -> int:
        return tree.combo_cost(factor=self._element_cost)

    def _moves_for(self, tree: ContractionTree) -> int:
        cost = self._cost(tree)
        return max(min(cost // _COST_A_MOVE, self._usual_moves), min(cost // _COST_A_FURTHER_MOVE, _MOST_MOVES))

    def _found(self, tree: ContractionTree) -> Found:
        return Found(tree.get_path(), tuple(sorted(self._labels[each] for each in tree.sliced_inds)))
