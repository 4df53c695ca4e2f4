"""fusec.einsum from end to end, on inputs of the kinds that other contraction libraries have got wrong."""

import functools
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import fusec
from tests.frontend.test_einsum import DTYPES, exact_einsum, random_call
from tests.kits.interpreted import assert_same, data
from tests.kits.tiers_kit import BACKENDS


@pytest.fixture(params=["auto", "generated"])
def einsum(request):
    return functools.partial(fusec.einsum, backend=request.param)


def unaligned(values):
    """The same values at an odd address."""
    moved = np.zeros(values.nbytes + 1, "u1")[1:].view(values.dtype).reshape(values.shape)
    moved[...] = values
    return moved


CASES = {
    "empty free index": ("nk,km,m->n", np.empty((0, 4)), data(4, 2), data(2)),
    "empty summed index": ("ak,kb->ab", np.empty((2, 0)), np.empty((0, 3))),
    "free index broadcasts": ("bk,bk->b", data(6, 3), data(1, 3)),
    "summed index broadcasts": ("ak,kb->ab", data(2, 1), data(5, 3)),
    "ellipsis and blanks": ("...pq , ...q -> ...p", data(2, 1, 3, 4), data(5, 4)),
    "two traces": ("ppqrq->r", data(2, 2, 3, 4, 3)),
    "index in one operand": ("axk,kb->ba", data(2, 5, 3), data(3, 4)),
    "implicit output": ("zk,kB", data(2, 3), data(3, 4)),
    "float32 times complex": ("t,dt,et->de", data(7, dtype="f4"), data(1, 7, dtype="D"), data(1, 7, dtype="D").conj()),
    "integer times complex": ("t,dt,et->de", data(7, dtype="i8"), data(4, 7, dtype="D"), data(4, 7, dtype="D").conj()),
    "path does not change dtype": ("a,a,b->b", np.full(2, 100, "i1"), np.full(2, 100, "i1"), np.array([1, -3], "i4")),
    "uint16 wraps exactly": ("bak,kc->bac", np.full((2, 1, 1), 60001, "u2"), np.full((1, 1), 40003, "u2")),
    "int64 is exact": ("k,k->", np.array([2**55, 1]), np.array([1, 1])),
    "no silent tf32": ("ak,kb->ab", np.full((128, 128), 1 + 2.0**-16, "f4"), np.eye(128, dtype="f4")),
    "new axis": ("mk,nk->mn", data(6)[None], data(4, 6)),
    "zero stride": ("mk,nk->mn", np.broadcast_to(data(6), (3, 6)), data(4, 6)),
    "overlapping rows": ("mk,nk->mn", as_strided(data(8), (3, 6), (8, 8)), data(4, 6)),
    "gaps": ("ak,kb->ab", data(19, 21, dtype="f4")[1:17, 3:19], data(16, 16, dtype="f4")),
    "batch past the grid's limit": ("nab,nb->na", data(70001, 2, 3, dtype="f4"), data(70001, 3, dtype="f4")),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.usefixtures("tier")
def test_matches_numpy(name, einsum, device):
    text, *operands = CASES[name]
    assert_same(device.get(einsum(text, *map(device.put, operands))), np.einsum(text, *operands))


@pytest.mark.usefixtures("tier")
def test_rank_64(einsum, device):
    if device.name == "cuda":
        pytest.importorskip("cupy", "14")
    a, v = data(2, 2, 3).reshape(2, *[1] * 61, 2, 3), data(3)
    assert_same(device.get(einsum("a...b,b->...a", device.put(a), device.put(v))), np.moveaxis((a * v).sum(-1), 0, -1))


@pytest.mark.usefixtures("tier")
def test_out_overlaps_an_operand(einsum, device):
    rows, w = data(5, 3), data(3)
    for source in (slice(1, None), slice(-1)):
        buffer = device.put(rows.copy())
        einsum("rc,c->rc", buffer[source], device.put(w), out=buffer[1:])
        assert_same(device.get(buffer), np.vstack([rows[:1], rows[source] * w]))


@pytest.mark.usefixtures("tier")
def test_out_is_a_contracted_operand(einsum, device):
    x, m, left, right = data(3, 2, 5), data(5, 5), data(5, 5, seed=1), data(5, 5, seed=2)
    out = device.put(x.copy())
    assert_same(device.get(einsum("pqs,st->pqt", out, device.put(m), out=out)), x @ m)
    out = device.put(m.copy())
    assert_same(device.get(einsum("pq->qp", out, out=out)), m.T)
    einsum("ab,bc,cd->ad", device.put(left), out, device.put(right), out=out)
    assert_same(device.get(out), left @ m.T @ right)


@pytest.mark.usefixtures("tier")
def test_out_of_rank_zero(einsum, device):
    x, m, y, out = data(300, 5), data(5, 6), data(300, 6), device.put(np.full((), 7.0))
    assert einsum("np,pq,nq->", *map(device.put, (x, m, y)), out=out) is out
    assert_same(device.get(out), ((x @ m) * y).sum())


@pytest.mark.usefixtures("tier")
def test_nan_in_out_is_not_read(einsum, device):
    z, out = data(3, 5, dtype="D"), device.put(np.full((3, 5), complex(np.nan, np.nan)))
    assert_same(device.get(einsum(",ab->ab", device.put(np.array(3.0)), device.put(z), out=out)), 3 * z)
    a, b, out = data(17, 3), data(3, 33), device.put(np.full((17, 33), np.nan))
    assert_same(device.get(einsum("ak,kb->ab", device.put(a), device.put(b), out=out, alpha=2, beta=0)), 2 * a @ b)


def test_a_mismatch_leaves_out_alone(einsum, device):
    out = device.put(np.ones((2, 2)))
    with pytest.raises(ValueError, match="index k is 3 in operand 0 but 4 in operand 1"):
        einsum("ak,kb,bc->ac", *map(device.put, (data(2, 3), data(4, 5), data(5, 2))), out=out)
    assert_same(device.get(out), np.ones((2, 2)))


@pytest.mark.usefixtures("tier")
def test_sublists(einsum, device):
    a, b = data(2, 3), data(3, 4)
    assert_same(device.get(einsum(device.put(a), [51, 30], device.put(b), [30, 2])), (a @ b).T)


@pytest.mark.usefixtures("tier")
def test_dtype_and_casting(einsum, device):
    a, b = device.put(np.array([[2**24, 1]], "f4")), device.put(np.ones((2, 1), "f4"))
    assert_same(device.get(einsum("ak,kb->ab", a, b, dtype="f8")), np.array([[2.0**24 + 1]]))
    with pytest.raises(TypeError, match="cannot be cast"):
        einsum("ak->", device.put(data(2, 2)), dtype="f4")


@pytest.mark.usefixtures("tier")
def test_negative_strides(einsum, device):
    a, b, buffer = data(4, 10)[::-1, ::-2], data(5, 3)[::-1], device.put(np.zeros((4, 3)))
    einsum("ak,kb->ab", device.put(a), device.put(b), out=buffer[::-1])
    assert_same(device.get(buffer)[::-1], a @ b)


@pytest.mark.usefixtures("tier")
def test_every_alignment(einsum, device):
    flat, b = data(260, dtype="f4"), data(16, 16, dtype="f4")
    for start in range(5):
        a = flat[start : start + 256].reshape(16, 16)
        assert_same(device.get(einsum("ak,kb->ab", device.put(a), device.put(b))), a @ b)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.usefixtures("tier")
def test_order(order, einsum, device):
    a, b = data(2, 3, 4), data(4, 5)
    got = einsum("abk,kc->cba", device.put(a), device.put(b), order=order)
    assert_same(device.get(got), (a @ b).T)
    assert got.flags[f"{order}_CONTIGUOUS"]


@pytest.mark.usefixtures("tier")
def test_threads(einsum, device):
    def job(seed):
        n = 9 + seed % 3
        a, b, c = data(n, 8, seed=seed), data(8, 7, seed=seed), data(7, n, seed=seed)
        assert_same(device.get(einsum("ak,kb,bc->ac", *map(device.put, (a, b, c)))), a @ b @ c)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(48)))


@pytest.mark.usefixtures("tier")
def test_offsets_past_32_bits(einsum, device, tmp_path):
    """Only three rows of the 8 GiB are touched."""
    size, step, small, v = 2**31 + 20, 2**30 + 8, data(3, 4, dtype="f4"), data(4, dtype="f4")
    if device.name == "cpu":
        rows = np.ndarray((3, 4), "f4", np.memmap(tmp_path / "sparse", "f4", "w+", shape=size), strides=(4 * step, 4))
    else:
        rows = device.cupy.ndarray((3, 4), "f4", device.cupy.cuda.alloc(4 * size), (4 * step, 4))
    einsum("ak->ak", device.put(small), out=rows)
    assert_same(device.get(rows[2]), small[2])
    assert_same(device.get(einsum("ak,k->a", rows, device.put(v))), small @ v)


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda"], indirect=True)
def test_counts_past_32_bits(einsum, device):
    count, row = 2**32 + 3, np.arange(1, 4)
    assert device.get(einsum("i->", device.put(np.broadcast_to(np.int64(2), count)))) == 2 * count
    assert device.get(einsum("ij,j->", device.put(np.broadcast_to(row, (count, 3))), device.put(row))) == 14 * count
    filled = einsum("i->i", device.put(np.broadcast_to(np.int8(7), count)))
    assert_same(device.get(filled[-4:]), np.full(4, 7, "i1"))


@pytest.mark.usefixtures("tier")
def test_operands_that_are_not_plain_arrays():
    class Tagged(np.ndarray):
        pass

    a, v = data(2, 3), data(3)
    read_only = np.broadcast_to(a, a.shape)
    for operand in (a.tolist(), a.view(Tagged), read_only, a.astype(a.dtype.newbyteorder()), unaligned(a)):
        assert_same(fusec.einsum("ak,k,->a", operand, v, 2), 2 * a @ v)


def random_view(values, rng):
    """The same values, with the axes in any order, gaps, and some strides negative."""
    order = rng.sample(range(values.ndim), values.ndim)
    steps = [rng.choice([1, 1, -1, 2]) for _ in order]
    buffer = np.zeros([values.shape[axis] * abs(step) for axis, step in zip(order, steps)], values.dtype)
    view = buffer[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))
    view[...] = values
    return view


@pytest.mark.parametrize("seed", range(20))
def test_random_subscripts_views_and_dtypes(seed, device, tier):
    rng = random.Random(seed)
    text, shapes = random_call(rng, extents=(1, 2, 3, 5, 9))
    dtypes = rng.choices(DTYPES, k=2)
    operands = [random_view(abs(data(*shape)).astype(rng.choice(dtypes)), rng) for shape in shapes]
    got = fusec.einsum(text, *map(device.put, operands), backend=BACKENDS[tier])
    assert_same(device.get(got), exact_einsum(text, *operands))
