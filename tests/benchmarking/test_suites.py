"""The suites' cases, and the paths that peers follow."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from fusec.benchmarking import peers, suites
from fusec.benchmarking.arrays import random_operands
from fusec.benchmarking.paths import along_paths, shrunk, stepwise, survey
from fusec.benchmarking.workloads import CASES, ODD_AND_EVEN

BY_NAME = {case.name: case for case in CASES + ODD_AND_EVEN}


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_the_peers_paths_compute_each_workload(case):
    # A chain may pick the elements of a short index by number.
    case = replace(case, dtype="complex128", extents={label: n if n <= 6 else 4 for label, n in case.extents.items()})
    operands, paths = random_operands(case, np), survey(case).paths
    expected = case.chain(lambda *arguments: np.einsum(*arguments, optimize=("greedy", 10**9)), *operands)
    ternary = {whole: peers._with_ternary_step(path) for whole, path in paths.items()}
    by_steps = [stepwise(each, lambda step: partial(np.einsum, step)) for each in (paths, ternary)]
    for einsum in along_paths(np, paths), *by_steps:
        np.testing.assert_allclose(case.chain(einsum, *operands), expected, rtol=1e-9)


def test_only_cases_too_large_for_a_cpu_shrink():
    assert shrunk(BY_NAME["density-odd"]) == BY_NAME["density-odd"]
    assert shrunk(BY_NAME["density-1024"]).extents == {"i": 1024, "j": 1024, "g": 4096}
    assert shrunk(BY_NAME["density-long"]).extents == {"i": 64, "j": 64, "g": 1 << 17}


def test_the_generator_repeats_itself_and_keeps_its_promises():
    def drawn(seed):
        return [*suites.variants(seed), *suites.chains(seed, 3), *suites.pairs(seed, 8)]

    cases = drawn(5)
    assert [(case.operands, case.extents) for case in cases] == [(case.operands, case.extents) for case in drawn(5)]
    assert all(survey(case).floor_us > 30 for case in cases)
    assert all(2 <= len(shape) <= 6 for case in cases[-8:] for shape in case.shapes)
    permuted = replace(BY_NAME["tensordot"], layouts="whcan,ncbhw")
    assert [each.flags.f_contiguous for each in random_operands(permuted, np)] == [True, False]
