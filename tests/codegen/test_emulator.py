"""The emulator catches each kind of planted fault, and passes the same kernel without it."""

from dataclasses import replace

import numpy as np
import pytest

from fusec.codegen import emulator
from fusec.errors import CompilerFault
from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, cast
from fusec.ir.lanes import (
    BLOCK,
    THREAD,
    Barrier,
    Branch,
    Buffer,
    Commit,
    Copy,
    Load,
    MatrixLoad,
    Mma,
    Space,
    Store,
    Wait,
    when,
)
from fusec.ir.lanes.hopper import ClusterBarrier, PeerCopy
from fusec.ir.target import Atom, Fragment
from tests.kits.lanes_kit import F64, at, emulate, index, kernel_of, loop, number, op, pointer, vector

SOURCE, OUT = pointer("source"), pointer("out")
TILE, OWN = Buffer("tile", F64, Space.SHARED, 8), Buffer("own", F64, Space.PRIVATE, 2)
BYTES = Buffer("bytes", DType.UINT8, Space.SHARED, 128)
LANE, NEIGHBOUR, ONE = index("lane"), op("bitwise_xor", THREAD, 1), Const(1, F64)

WRITE = Store(at(TILE, THREAD), Load(at(SOURCE, THREAD)))
FETCH = Copy(at(TILE, THREAD), at(SOURCE, THREAD), 1, asynchronous=True)
READ_OWN, READ_OTHER = (Store(at(OUT, THREAD), Load(at(TILE, which))) for which in (THREAD, NEIGHBOUR))


def run(*body, blocks=1):
    out = np.zeros(4)
    kernel = kernel_of((SOURCE, OUT), *body, threads=4, private=(OWN,), shared=((TILE, 0), (BYTES, 0)))
    emulate(kernel, blocks, np.arange(1.0, 9), out)
    return out.tolist()


FAULTS = {
    "read out of bounds: source.8": [Store(at(OUT, THREAD), Load(at(SOURCE, THREAD, 5)))],
    "read out of bounds: source.-1": [Store(at(OUT, THREAD), Load(at(SOURCE, THREAD, -1), op("less", THREAD, 1)))],
    "write out of bounds: out": [Store(at(OUT, THREAD, 1), ONE)],
    "write out of bounds: tile": [Store(at(TILE, THREAD, 5), ONE)],
    "write out of bounds: own.2": [Store(at(OWN, 2), ONE)],
    "read out of bounds: own.3": [Store(at(OUT, THREAD), Load(at(OWN, THREAD)))],
    "write out of bounds: tile.9": [Copy(at(TILE, (THREAD, 2), 2), at(SOURCE, 0), 2, op("less", THREAD, 1))],
    "misaligned in source": [Copy(at(OWN, 0), at(SOURCE, THREAD), 2)],
    "misaligned in tile": [Copy(at(TILE, 1), at(OWN, 0), 2, op("less", THREAD, 1))],
    "is not contiguous": [vector(LANE, 2, Store(at(OWN, LANE), Load(at(SOURCE, (LANE, 2), contiguous=True))))],
    "read after write": [WRITE, READ_OTHER],
    "write after read": [WRITE, Barrier(), READ_OTHER, WRITE],
    "write after write": [WRITE, Store(at(TILE, NEIGHBOUR), ONE)],
    "write after write .* byte 0": [Store(at(TILE, 0), ONE)],
    "read after write .* in bytes": [WRITE, Store(at(OUT, THREAD), cast(Load(at(BYTES, 15)), F64))],
    "read after write with no barrier": [FETCH, Commit(), Barrier(), READ_OTHER, Barrier(), Wait(0)],
    "read after write with no": [FETCH, Commit(), Barrier(), Wait(0), READ_OTHER],
    "write after read with": [WRITE, Barrier(), READ_OTHER, FETCH, Commit(), Barrier(), Wait(0)],
    "copies pending": [FETCH, Commit(), Wait(1)],
    "ends with asynchronous copies": [FETCH, Wait(0)],
    "differ between threads": [loop(LANE, THREAD, Barrier())],
}


@pytest.mark.parametrize("message", FAULTS)
def test_reports(message):
    with pytest.raises(CompilerFault, match=message):
        run(*FAULTS[message])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ([WRITE, READ_OWN, WRITE], [1, 2, 3, 4]),
        ([WRITE, Barrier(), READ_OTHER, Barrier(), WRITE], [2, 1, 4, 3]),
        ([FETCH, Commit(), Wait(0), READ_OWN], [1, 2, 3, 4]),
        ([FETCH, Commit(), Commit(), Wait(1), Barrier(), READ_OTHER], [2, 1, 4, 3]),
        ([Store(at(OUT, THREAD), Load(at(SOURCE, THREAD, 6), op("less", THREAD, 2)))], [7, 8, 0, 0]),
        ([Store(at(OUT, THREAD, 3), ONE, op("less", THREAD, 1))], [0, 0, 0, 1]),
        ([Branch(op("less", THREAD, 2), (Store(at(OUT, THREAD), Load(at(SOURCE, THREAD, 6))),))], [7, 8, 0, 0]),
    ],
)
def test_passes(body, expected):
    assert run(*body) == expected


@pytest.mark.parametrize(
    "body",
    [
        [READ_OWN],
        [Store(at(OUT, THREAD), Load(at(OWN, 1)))],
        [WRITE, FETCH, Commit(), READ_OWN, Wait(0)],
        [Store(at(TILE, THREAD), ONE, op("less", BLOCK, 1)), READ_OWN],
        [Store(at(OWN, 0), ONE, op("less", BLOCK, 1)), Store(at(OUT, THREAD), Load(at(OWN, 0)))],
    ],
    ids=["shared", "private", "in flight", "shared by the last block", "private to the last block"],
)
def test_memory_that_holds_nothing_yet_is_poison(body):
    assert np.isnan(run(*body, blocks=2)).all()


@pytest.mark.parametrize(
    ("message", "start", "between"),
    [("misaligned in rows", 2, [Barrier()]), ("out of bounds: rows", 100, [Barrier()]), ("read after write", 0, [])],
)
def test_a_matrix_load_is_checked(message, start, between):
    rows, own = Buffer("rows", DType.FLOAT32, Space.SHARED, 128), Buffer("own", DType.FLOAT32, Space.PRIVATE, 4)
    write, load = (
        Copy(at(rows, (THREAD, 4)), at(own, 0), 4),
        MatrixLoad(at(own, 0), at(rows, (THREAD, 4), start), 1, False),
    )
    with pytest.raises(CompilerFault, match=message):
        emulate(kernel_of((), write, *between, load, threads=32, private=(own,), shared=((rows, 0),)), 1)


def test_a_pointer_may_start_inside_its_allocation():
    source, out = np.arange(4.0), np.zeros(1)
    kernel = kernel_of((SOURCE, OUT), Store(at(OUT, 0), Load(at(SOURCE, -2))))
    emulator.run(kernel, 1, [(source.view(np.uint8), 24), (out.view(np.uint8), 0)])
    assert out[0] == 1


@pytest.mark.parametrize(("digit", "expected"), [("n0", [6, 8, 10, 12]), ("b0", [6, 10, 16, 24])])
def test_any_atom_is_emulated_from_its_table(digit, expected):
    along = Fragment(vector=(digit,))
    atom = Atom("vector", F64, F64, ((digit, 4),), along if digit == "b0" else Fragment(), along, along, rate=8)
    own, out = Buffer("own", F64, Space.PRIVATE, 8), np.zeros(4)
    kernel = kernel_of(
        (SOURCE, OUT),
        vector(LANE, 8, Store(at(own, LANE), Load(at(SOURCE, LANE)))),
        Mma(atom, at(own, 4), at(own, 0), at(own, 0)),
        vector(LANE, 4, Store(at(OUT, LANE), Load(at(own, LANE, 4)))),
        private=(own,),
    )
    emulate(kernel, 1, np.arange(1.0, 9), out)
    assert out.tolist() == expected


def run_cluster(*body, blocks=2):
    out, alone = np.zeros(4), kernel_of((SOURCE, OUT), threads=4, private=(OWN,), shared=((TILE, 0),))
    emulate(replace(alone, body=body, cluster=2), blocks, np.arange(1.0, 9), out)
    return out.tolist()


def pull(block=1, rank=0):
    copy = PeerCopy(at(OWN, 0), at(TILE, THREAD), 1, number(rank))
    return when(op("equal", BLOCK, block), (copy, Store(at(OUT, THREAD), Load(at(OWN, 0)))))


POST, MEET = Store(at(TILE, THREAD), Load(at(SOURCE, THREAD, (BLOCK, 4)))), ClusterBarrier()
CLUSTER_FAULTS = {
    "no barrier before": [POST, pull(), MEET, MEET],
    "barrier before and after": [POST, MEET, pull()],
    "while that block writes it": [POST, MEET, Store(at(TILE, THREAD), ONE), pull(), MEET],
    "not an earlier one": [POST, MEET, pull(block=0, rank=1), MEET],
    "different numbers": [when(op("equal", BLOCK, 0), (MEET,))],
}


def test_a_block_reads_the_shared_memory_of_another_in_its_cluster():
    assert run_cluster(POST, MEET, pull(), MEET) == [1, 2, 3, 4]
    with pytest.raises(CompilerFault, match="whole number of clusters"):
        run_cluster(POST, blocks=1)


@pytest.mark.parametrize("message", CLUSTER_FAULTS)
def test_reports_of_clusters(message):
    with pytest.raises(CompilerFault, match=message):
        run_cluster(*CLUSTER_FAULTS[message])
