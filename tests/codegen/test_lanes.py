"""The printer and the verifier of Lanes."""

from dataclasses import replace

import pytest

from fusec.errors import CompilerFault
from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Const, Var, apply
from fusec.ir.lanes import (
    THREAD,
    Barrier,
    Branch,
    Buffer,
    Commit,
    Copy,
    Let,
    Load,
    MatrixLoad,
    Mma,
    Ref,
    Scope,
    Shuffle,
    Space,
    Store,
    Wait,
)
from fusec.ir.lanes.plain import Fetch, KSteps
from fusec.ir.lanes.printer import show, show_body
from fusec.passes.rewrite import rewrite
from tests.kits.lanes_kit import F64, SM_90, at, float64_mma, index, kernel_of, loop, op, pointer, unrolled, vector
from tests.kits.random_programs import random_program
from tests.passes.test_schedules import traced

SOURCE, OUT, HALVES, N = pointer("source"), pointer("out"), pointer("halves", DType.FLOAT16), index("n")
TILE, OWN = Buffer("tile", F64, Space.SHARED, 8), Buffer("own", F64, Space.PRIVATE, 4)
K, X, ONE = index("k"), Var("x", F64), Const(1, F64)


def kernel_with(*body, parameters=(SOURCE, OUT, HALVES, N), threads=32, private=(OWN,), start=64):
    return kernel_of(parameters, *body, threads=threads, private=private, shared=((TILE, start),))


def test_show():
    kernel = kernel_with(
        Copy(at(TILE, THREAD), at(SOURCE, THREAD), 1, op("less", THREAD, N), True, op("less", THREAD, 8)),
        Commit(),
        Wait(0),
        Barrier(),
        Scope("product", (loop(K, N, Mma(float64_mma(SM_90), at(OWN, 0), at(OWN, 1), at(OWN, 2))),)),
        vector(K, 4, Let(X, Load(at(OWN, K))), Store(at(OUT, K), X, op("less", K, N))),
    )
    assert show(kernel).splitlines() == [
        "kernel(source: float64*, out: float64*, halves: float16*, n: int32) on 32 threads, 1 resident:",
        "  shared tile: float64[8] at byte 64",
        "  private own: float64[4]",
        "  async copy 1 to tile[thread] from source[thread] if (thread < n), only if (thread < 8)",
        "  commit",
        "  wait until 0 pending",
        "  barrier",
        "  product:",
        "    for k in 0..n:",
        "      own[0] += m16n8k4_f64(own[1], own[2])",
        "  for k in 0..4, vector:",
        "    x: float64 = own[k]",
        "    out[k] = x if (k < n)",
    ]


ARRIVAL = unrolled(K, 2, Copy(at(TILE, K), at(SOURCE, K), 1, asynchronous=True))
READ = Store(at(OWN, 0), Load(at(TILE, K)))


def test_show_the_statements_that_pipelining_replaces():
    product = Store(at(OUT, 0), Load(at(OWN, 0)))
    kernel = kernel_with(Fetch((TILE,), (ARRIVAL,), (), ()), KSteps(K, 2, (OWN,), (READ,), (product,)))
    assert show_body(kernel.body).splitlines() == [
        "fetch tile:",
        "  copy:",
        "    for k in 0..2, unrolled:",
        "      async copy 1 to tile[k] from source[k]",
        "k-steps k in 0..2, through own:",
        "  read:",
        "    own[0] = tile[k]",
        "  multiply:",
        "    out[0] = own[0]",
    ]


@pytest.mark.parametrize(
    ("function", "broken", "name"),
    [
        (
            "fusec.passes.lower.number_tiles",
            lambda _, address: address.definitions.append(Let(X, N)),
            "lowering",
        ),
        ("fusec.passes.gpu.lowering.pipeline", lambda body, *_: ((Let(X, N),), set()), "pipelining"),
        ("fusec.passes.gpu.lowering.insert_barriers", lambda *_: (Let(X, N),), "placing barriers"),
    ],
)
def test_a_fault_names_the_pass_that_made_it(monkeypatch, function, broken, name):
    graph, _ = traced(lambda einsum, a: a + 1, "float64", "i", {"i": 9}, seed=0)
    monkeypatch.setattr(function, broken)
    with pytest.raises(CompilerFault, match=f"after {name}: invalid Lanes"):
        random_program(rewrite(graph), SM_90, seed=0)


BODIES = {
    "no float64 named x is in scope, in `out.0. = x`": [Scope("", (Let(X, ONE),)), Store(at(OUT, 0), X)],
    "no int32 named k": [loop(K, 2, Let(K, op("add", K, 1)))],
    "bound twice": [Let(X, ONE), Let(X, ONE)],
    "name of a buffer": [Let(Var("own", F64), ONE)],
    "n is int32, not float64": [Store(at(OUT, 0), N)],
    "n is int32, not bool": [Store(at(OUT, 0), ONE, N)],
    "1.0 is float64, not int32": [Let(K, apply("add", ONE, N))],
    "no sqrt on int32": [Let(K, apply("sqrt", N))],
    "no add on float16": [Let(Var("h", DType.FLOAT16), apply("add", *[Load(at(HALVES, 0))] * 2))],
    "add takes 2 arguments": [Let(K, apply("add", N, N, N))],
    "changes the size": [Let(X, Apply("bitcast", (N,), F64))],
    "an offset is an int32": [Store(Ref(OUT, ONE), ONE)],
    "other is not declared": [Store(at(pointer("other"), 0), ONE)],
    "out is both read and written": [Store(at(OUT, 0), Load(at(OUT, 1)))],
    "bounds must be constants": [unrolled(K, N)],
    "power of two": [vector(K, 6)],
    "only Lets and Stores": [vector(K, 4, Barrier())],
    "moves 32 bytes": [Copy(at(OWN, 0), at(SOURCE, 0), 4)],
    "does not convert": [Copy(at(OWN, 0), at(HALVES, 0), 1)],
    "from main to shared": [Copy(at(OWN, 0), at(SOURCE, 0), 1, asynchronous=True)],
    "can be unwanted": [Copy(at(OWN, 0), at(SOURCE, 0), 1, wanted=op("less", N, 1))],
    "tile is not private": [Mma(float64_mma(SM_90), at(OWN, 0), at(TILE, 0), at(OWN, 0))],
    "own is not float32": [Mma(SM_90.rounding_atoms[0], at(OWN, 0), at(OWN, 0), at(OWN, 0))],
    "from shared to private": [MatrixLoad(at(OWN, 0), at(SOURCE, 0), 1, False)],
    "1, 2 or 4 matrices, in `load 3 transposed matrices to": [MatrixLoad(at(OWN, 0), at(TILE, 0), 3, True)],
    "cannot load float64": [MatrixLoad(at(OWN, 0), at(TILE, 0), 1, False)],
    "stays in a whole warp": [Let(X, Shuffle(ONE, 32))],
    "cannot work together, in `if .n < 1.:": [Branch(op("less", N, 1), (Barrier(),))],
    "cannot work together": [Branch(op("less", N, 1), (Let(X, Shuffle(ONE, 1)),))],
    "only a serial loop can poll": [replace(unrolled(K, 2), polls=True)],
    "end in an asynchronous copy": [Fetch((TILE,), (unrolled(K, 2, READ),), (), ())],
    "its own tiles": [Fetch((), (ARRIVAL,), (), ())],
    "must end in registers": [Fetch((TILE,), (), (Store(at(TILE, 0), ONE),), ())],
    "must fill its fragments": [KSteps(K, 2, (), (READ,), ())],
    "must not write its fragments": [KSteps(K, 2, (OWN,), (READ,), (Store(at(OWN, 0), ONE),))],
    "no int32 named k is in scope": [KSteps(K, 2, (OWN,), (READ,), (Store(at(OUT, K), ONE),))],
}


@pytest.mark.parametrize("message", BODIES)
def test_verify_refuses_a_statement(message):
    with pytest.raises(CompilerFault, match=message):
        kernel_with(*BODIES[message])


@pytest.mark.parametrize(
    ("message", "declarations"),
    [
        ("n is declared twice", {"parameters": (N, N)}),
        ("h is a half", {"parameters": (Var("h", DType.FLOAT16),)}),
        ("z is complex", {"parameters": (pointer("z", DType.COMPLEX64),)}),
        ("other is declared as private", {"private": (pointer("other"),)}),
        ("multiple of 64", {"start": 32}),
    ],
)
def test_verify_refuses_a_declaration(message, declarations):
    with pytest.raises(CompilerFault, match=message):
        kernel_with(**declarations)
