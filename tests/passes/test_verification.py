"""A pass that breaks its IR is named."""

from dataclasses import replace

import numpy as np
import pytest

import fusec
from fusec.errors import CompilerFault
from fusec.passes import rewrite as rewrites
from fusec.passes.partition.cutting import cut
from fusec.passes.plan import planner
from tests.passes.test_rewrites import einsum_graph

SQUARE = np.ones((3, 3))


@pytest.mark.parametrize("switch", ["FUSEC_VERIFY", "FUSEC_DUMP", None])
def test_a_rewrite_is_verified_only_under_a_switch(monkeypatch, tmp_path, switch):
    monkeypatch.setattr(rewrites, "canonicalize", lambda graph: replace(graph, ops=graph.ops * 2))
    monkeypatch.delenv("FUSEC_VERIFY")
    graph = einsum_graph("ij->i", SQUARE)
    if switch is None:
        assert len(rewrites.rewrite(graph).ops) == 2
        return
    monkeypatch.setenv(switch, str(tmp_path))
    with pytest.raises(CompilerFault, match=r"after the rewrite 'canonical'.*defined twice"):
        rewrites.rewrite(graph)


def test_a_part_is_verified():
    graph = einsum_graph("ij->i", SQUARE)
    with pytest.raises(CompilerFault, match="after cutting out a part"):
        cut(graph, graph.ops * 2, graph.outputs, {})


@pytest.mark.parametrize(
    "damage",
    [
        lambda nest: replace(nest, body=nest.body[-1:]),
        lambda nest: replace(nest, scheduler=nest.scheduler._replace(persistent=next(iter(nest.tiles)))),
    ],
)
def test_a_nest_is_verified(monkeypatch, damage):
    def without_the_sum(*arguments, tile=planner.tile):
        return damage(tile(*arguments))

    monkeypatch.setattr(planner, "tile", without_the_sum)
    with pytest.raises(CompilerFault, match="after tiling"):
        fusec.compile("ijklm->mj", target="avx2").plan(np.ones((3,) * 5, np.int16))
