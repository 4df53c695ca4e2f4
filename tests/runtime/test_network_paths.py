"""The paths that fusec finds for products of many operands."""

import random

import opt_einsum
import pytest

from benchmarks.lattices import lattice, random_graph
from fusec.passes.rewrite import network_paths
from fusec.passes.rewrite.network_paths import network_path
from fusec.passes.rewrite.paths import Einsum
from tests.kits.runtime_kit import run_python


def einsum_of(subscripts, operands):
    inputs, output = subscripts.split("->")
    sizes = {label: n for term, each in zip(inputs.split(","), operands) for label, n in zip(term, each.shape)}
    *terms, result = (frozenset(map(list(sizes).index, term)) for term in (*inputs.split(","), output))
    return Einsum(tuple(terms), result, tuple(sizes.values()))


def test_a_costly_network_is_searched_once_and_leaves_the_global_generator_alone(monkeypatch):
    subscripts, operands = random_graph(30, 4, 4)
    before = random.getstate()
    found = network_path(einsum_of(subscripts, operands), 64, None)
    ours, greedy = (
        opt_einsum.contract_path(subscripts, *operands, optimize=each)[1] for each in (found.path, "greedy")
    )
    assert ours.opt_cost < greedy.opt_cost / 4 and random.getstate() == before
    network_path.cache_clear()
    monkeypatch.setattr(network_paths._Search, "whole", lambda *_: pytest.fail("it is on disk"))
    assert network_path(einsum_of(subscripts, operands), 64, None) == found


def test_less_effort_makes_fewer_moves_and_still_beats_the_greedy_path(monkeypatch):
    subscripts, operands = random_graph(30, 4, 4)
    sweeps, anneal = [], network_paths._Search._annealed
    monkeypatch.setattr(network_paths._Search, "_annealed", lambda *given: sweeps.append(given[2]) or anneal(*given))
    found = network_path(einsum_of(subscripts, operands), 64, None, 1 / 4)
    ours, greedy = (
        opt_einsum.contract_path(subscripts, *operands, optimize=each)[1] for each in (found.path, "greedy")
    )
    assert ours.opt_cost < greedy.opt_cost / 2 and 0 < 30 * sum(sweeps) <= network_paths._USUAL_MOVES / 4


def test_the_path_is_the_same_in_every_process(tmp_path):
    script = """if True:
        from tests.runtime.test_network_paths import einsum_of, lattice, network_path
        print(network_path(einsum_of(*lattice(4, 4, bonds=[16])), 64, 1 << 12))
    """
    other = run_python("-c", script, FUSEC_CACHE_DIR=str(tmp_path), PYTHONHASHSEED="1")
    found = network_path(einsum_of(*lattice(4, 4, bonds=[16])), 64, 1 << 12)
    assert found.sliced and other.strip() == str(found)


def test_a_cheap_network_keeps_its_greedy_path(monkeypatch):
    monkeypatch.setattr(network_paths, "_Search", lambda *_: pytest.fail("it is not worth a search"))
    assert len(network_path(einsum_of(*lattice(3, 20)), 64, None).path) == 59
