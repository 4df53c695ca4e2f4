"""A fused function writes to its arguments as it does eagerly."""

import tracemalloc
from types import SimpleNamespace

import numpy as np
import pytest

import fusec
from tests.kits import random_writes
from tests.kits.interpreted import assert_same, data
from tests.kits.tiers_kit import interpreting

A, B, H = data(4, 4), data(4, 4, seed=1), data(4, 3)


def add_product(total, h):
    total += h @ h.T
    return total


def add_rows(total, h, start):
    fusec.contract("ik,jk->ij", h[:3], h, beta=1, out=total[start : start + 3])


def shift_diagonal(a, b):
    np.einsum("ii->i", a)[:] -= b[0]


def mask(a, b):
    a[abs(a) < 2] = 0
    return a.sum()


def swap(a, b):
    old = a.copy()
    a[...], b[...] = b, old
    return b, a


def through_reshapes(a, b):
    a.reshape(-1)[3:9] *= 2
    np.ascontiguousarray(b)[0] += 1
    b.reshape(2, 2, 4)[1] = 7


def centre(a, b):
    a -= a.mean(0)
    np.matmul(b, b, out=b)


@pytest.mark.parametrize("function", [add_product, shift_diagonal, mask, swap, through_reshapes, centre])
@pytest.mark.usefixtures("tier")
def test_arguments_end_as_they_do_eagerly(device, function):
    fused, want, got = fusec.fuse(function), [A.copy(), B.copy()], [device.put(A.copy()), device.put(B.copy())]
    for _ in range(3):
        expected, result = function(*want), fused(*got)
        assert_same([*map(device.get, got)], want)
    assert (result is None, result is got[0]) == (expected is None, expected is want[0])
    if function is swap:
        assert result[0] is got[1] and result[1] is got[0]


def check_random(device, seed, layouts):
    function = random_writes.function(seed)
    fused = fusec.fuse(function)
    for layout in layouts:
        want = data(*random_writes.MEMORY, seed=seed)
        got = device.put(want.copy())
        for p, q, i in ((0, 1, np.array([3, 1])), (2, 2, np.array([-2, 2]))):
            expected = function(*random_writes.views(want, layout), p, q, i)
            results = fused(*random_writes.views(got, layout), p, q, device.put(i))
            np.testing.assert_allclose(device.get(got), want, 1e-12, err_msg=random_writes.source(seed))
            for result, each in zip(results, expected, strict=True):
                np.testing.assert_allclose(device.get(result), each, 1e-12, err_msg=random_writes.source(seed))


@pytest.mark.parametrize("seed", range(30))
def test_random_writes_to_shared_memory_in_the_interpreter(device, seed):
    with interpreting():
        check_random(device, seed, range(4 * seed, 4 * seed + 4))


@pytest.mark.parametrize("seed", range(30, 36))
def test_random_writes_to_shared_memory_in_kernels(device, seed):
    check_random(device, seed, [seed])


@pytest.mark.usefixtures("tier")
def test_a_part_that_a_number_picks_is_stored_in_place(device):
    fused, want, got = fusec.fuse(add_rows), np.zeros((8, 4)), device.put(np.zeros((8, 4)))
    for start in (0, 1, 5, 1):
        want[start : start + 3] += H[:3] @ H.T
        assert fused(got, device.put(H), start) is None
    assert_same(device.get(got), want)


def peak_bytes(call):
    call()
    tracemalloc.start()
    call()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def damp(total, h):
    total *= 0.5
    total += h @ h.T


def add_halves(total, h):
    total[:200] += 1
    total[200:, ::-1] *= h[0, 0]


def test_accumulating_makes_no_copy():
    total, h = np.zeros((400, 400)), np.ones((400, 8))
    into = fusec.fuse(lambda total, h: 2 * total + h @ h.T).plan(total, h, out=total)
    assert peak_bytes(lambda: into(total, h, out=total)) < total.nbytes / 4 and (total == 24).all()
    for function in (add_product, damp, add_halves):
        plan = fusec.fuse(function).plan(total, h)
        assert peak_bytes(lambda plan=plan: plan(total, h)) < total.nbytes / 4


@pytest.mark.usefixtures("tier")
def test_only_the_written_elements_are_touched():
    """The other rows lie in memory that cannot be written."""
    mmap, ctypes = pytest.importorskip("mmap"), pytest.importorskip("ctypes")
    total = np.frombuffer(mmap.mmap(-1, 8 * mmap.PAGESIZE)).reshape(8, -1)
    h, protect = np.ones((total.shape[1], 2)), ctypes.CDLL(None).mprotect
    assert protect(ctypes.c_void_p(total[4:].ctypes.data), ctypes.c_size_t(total[4:].nbytes), mmap.PROT_READ) == 0
    fusec.fuse(add_rows)(total, h, 1)
    fusec.fuse(lambda total: total[:2].__iadd__(total[2:4].sum(0)))(total)
    assert_same(total[:, 0], np.array([4.0, 6, 2, 2, 0, 0, 0, 0]))


@pytest.mark.usefixtures("tier")
def test_arrays_in_objects_and_closures():
    def make():
        state, table, items, total = SimpleNamespace(x=A.copy()), {"y": A.copy()}, [A.copy()], A.copy()

        def step(b):
            nonlocal total
            state.x += b
            table["y"] *= state.x
            items[0][1] -= b[0]
            total += table["y"]
            return state.x

        return step, [state.x, table["y"], items[0], total]

    (step, got), (eager, want) = make(), make()
    fused = fusec.fuse(step)
    for _ in range(3):
        assert fused(B) is got[0] and eager(B) is want[0]
    assert_same(got, want)


@pytest.mark.usefixtures("tier")
def test_a_nested_function_writes_too():
    inner, total = fusec.fuse(add_product), A.copy()
    assert fusec.fuse(lambda total, h: inner(inner(total, h), h))(total, H) is total
    assert_same(total, A + 2 * H @ H.T)


@pytest.mark.usefixtures("tier")
def test_out_takes_the_result_beside_the_writes():
    total, out = A.copy(), np.empty((4, 4))
    assert fusec.fuse(add_product)(total, H, out=out) is out
    assert_same((total, out), (A + H @ H.T,) * 2)
    with pytest.raises(fusec.FusecError, match="argument and out share memory"):
        fusec.fuse(add_product)(total, H, out=total)


def test_plans_tuning_and_slices():
    total, fused = np.zeros((4, 4)), fusec.fuse(add_product)
    tuned = fused.tune(total, H, generations=1, population=2, elites=1, progress=False)
    sliced = fused.with_options(min_slices=2).plan(total, H)
    assert not total.any() and sliced.slices > 1 and "total" in tuned.explain()
    assert tuned(total, H) is total and sliced(total, H) is total
    assert_same(total, 2 * H @ H.T)
    with pytest.raises(fusec.FusecError, match="only as a whole"):
        sliced.run_slices(range(1), total, H)
    with pytest.raises(fusec.FusecError, match="must change nothing"):
        fusec.benchmark(fused, total, H)


class WithNorm:
    def __init__(self, a):
        self.a = a

    @property
    def norm(self):
        return (self.a * self.a).sum()


def normalise(a):
    a += 1
    return HOLDER.norm


def flatten(a):
    a.T.reshape(-1)[0] = 0


def as_bits(a, bits):
    a += 1
    return bits + 1


def checked(a, rows):
    a += 1
    return a[rows]


HOLDER = WithNorm(A)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda a: fusec.fuse(normalise)(a), r"(?s)would not see the change to a.*HOLDER\.norm"),
        (lambda a: fusec.fuse(flatten)(a), r"(?s)view of an argument or a copy.*reshape"),
        (lambda a: fusec.fuse(lambda a: np.asfortranarray(a).fill(0))(a), "view of an argument or a copy"),
        (lambda a: fusec.fuse(as_bits)(a, a.view("i8")), r"(?s)as another dtype.*bits \+ 1"),
        (lambda a: fusec.fuse(checked)(a, np.array([0, 4])), "out of range"),
        (
            lambda a: fusec.fuse(swap)(a, np.broadcast_to(B, (4, 4))),
            r"(?s)b is read-only.*b, old",
        ),
        (
            lambda a: fusec.fuse(swap)(a, np.lib.stride_tricks.as_strided(B, (4, 4), (8, 8))),
            "elements of b overlap",
        ),
        (lambda a: fusec.vjp(add_product)(a, H, B), "vjp gives only gradients"),
    ],
)
@pytest.mark.usefixtures("tier")
def test_a_refused_call_changes_nothing(call, message):
    with pytest.raises(fusec.FusecError, match=message):
        call(a := A.copy())
    assert_same(a, A)


def test_an_immutable_array_is_refused():
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(fusec.FusecError, match=r"(?s)immutable.*total \+="):
        fusec.fuse(add_product)(jnp.ones((4, 4)), jnp.ones((4, 3)))


def test_from_numba():
    numba = pytest.importorskip("numba")
    total, h = np.zeros((8, 4)), H.copy()
    plan = fusec.fuse(add_rows).plan(total, h, 0)

    @numba.njit
    def sweep(total, h):
        for start in range(2):
            plan(total, h, 4 * start)

    sweep(total, h)
    assert_same(total, np.tile(np.vstack([H[:3] @ H.T, np.zeros(4)]), (2, 1)))
