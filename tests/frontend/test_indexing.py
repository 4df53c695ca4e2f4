"""Reads, assignments and accumulations at index arrays, against NumPy and PyTorch."""

import random

import numpy as np
import pytest

import fusec
from fusec.ir.graph import Gather, Put, Scatter, accesses
from fusec.passes.rewrite.simplify import live_ops
from tests.frontend.test_eager import rng_for
from tests.frontend.test_eager_gradients import assert_none, eager_vjp, faults_of
from tests.kits.eager_cases import lines
from tests.kits.eager_kit import differences, eagerly, function_of
from tests.kits.interpreted import Interpreted, assert_same, data
from tests.kits.tiers_kit import interpreting

torch = pytest.importorskip("torch")


def random_key(choice, shape):
    """Parts of a key, and index arrays for those parts that are `int`."""
    rng, common = np.random.default_rng(choice.randrange(2**32)), choice.choices([1, 2, 3, 4], k=choice.randint(0, 3))
    parts, arrays = [], []
    for extent in shape:
        own = [
            choice.choice([each, each, 1]) for each in common[choice.randint(0, len(common)) * choice.randint(0, 1) :]
        ]
        indices, kind = rng.integers(-extent, extent, own), choice.choice("aaaalmnss")
        arrays += [indices] * (kind == "a")
        constants = {"l": indices.tolist(), "m": (rng.random(extent) < 0.6).tolist(), "n": choice.randrange(extent)}
        slices = [slice(None), slice(None), slice(1, None), slice(None, None, 2)]
        parts.append(int if kind == "a" else constants.get(kind, choice.choice(slices)))
    if slice(None) in parts and choice.random() < 0.4:
        parts[parts.index(slice(None))] = ...
    elif choice.random() < 0.2:
        parts.insert(choice.randint(0, len(parts)), ...)
    if choice.random() < 0.3:
        parts.insert(choice.randint(0, len(parts)), None)
    return parts, arrays


def key_of(parts, arrays):
    rest = iter(arrays)
    return tuple([next(rest) if part is int else part for part in parts])


def read(x, y, key):
    return x[key] * y


def assign(x, y, key):
    x = x * 1
    x[key] = y
    return x * x


def add(x, y, key):
    x = x * 1
    x[key] += y * y
    return x


def reduce_at(ufunc):
    def reduce(x, y, key):
        ufunc.at(x := x * 1, key, y)
        return x

    return reduce


def random_case(seed, library):
    """A function of two arrays and the index arrays, its arguments, and the same function of the first two alone."""
    choice = random.Random(seed)
    shape = choice.choices([1, 2, 3, 5, 17], [1, 2, 3, 3, 1], k=choice.randint(1, 4))
    parts, arrays = random_key(choice, shape)
    ways = [read, assign, add] + [reduce_at(choice.choice([np.add, np.multiply, np.maximum]))] * (library is np)
    way, convert = choice.choice(ways), np.asarray if library is np else torch.from_numpy
    x, arrays = convert(data(*shape, seed=seed)), [*map(convert, arrays)]
    if (chosen := eagerly(lambda: x[key_of(parts, arrays)])) is None:
        return None
    y = convert(data(*[choice.choice([n, n, n, 1]) for n in chosen.shape[choice.randint(0, 1) :]], seed=seed))
    return lambda x, y, *arrays: way(x, y, key_of(parts, arrays)), (x, y, *arrays)


def faults_at_random(seed, library):
    if not (case := random_case(seed, library)):
        return []
    function, (x, y, *arrays) = case
    faults = [differences(Interpreted(function)(x, y, *arrays), function(x, y, *arrays), ulps=0)]
    if library is torch:
        faults += faults_of(lambda x, y: function(x, y, *arrays), (x, y), np.random.default_rng(seed), order=2)
    return [fault and f"seed {seed}: {fault}" for fault in faults]


@pytest.mark.parametrize(("library", "count"), [(np, 200), (torch, 50)], ids=["numpy", "torch"])
def test_random_keys(library, count):
    assert_none(fault for seed in range(count) for fault in faults_at_random(seed, library))


def with_subscripts(text, library):
    """A function of x and y, which are 5 x 4, and of subscripts below 4: i is a vector of 5, and j is 5 x 4."""
    rng, convert = rng_for(text), np.asarray if library is np else torch.from_numpy
    x, y = (convert(rng.integers(-1, 3, (5, 4)).astype(float)) for _ in range(2))
    i, j = convert(rng.integers(0, 4, 5)), convert(rng.integers(0, 4, (5, 4)))
    inner = function_of(f"lambda i, j: {text}")
    return lambda x, y, i, j: inner(x, y)(i, j), (x, y, i, j)


NUMPY_CASES = lines("""
x[np.ix_(i, i)]; x[np.ix_(i, [True, False, True, True])]; x[i][:, i]; x[np.tril_indices(4)]; x[np.tri(5, 4, dtype=bool)]
np.take_along_axis(x, j, 0); np.take_along_axis(x, i[:, None], 1); np.take_along_axis(x[:1], j, 1); x.T[1:, i]
(np.put_along_axis(t := x * 1, j, y, 1), t)[1]; (np.put_along_axis(t := x * 1, i[:1, None], 7, 0), t)[1]
(np.put(t := x * 1, j * 9, y[0, :3], "wrap"), t)[1]; ((t := x.T * 1).put(i - 2, 5), t)[1]
(np.place(t := x * 1, j > 1, y[0]), t)[1]; np.bincount(i, minlength=6); np.bincount(j[0], x[0], 4)
(np.subtract.at(t := np.zeros((40, 4)) + 1, i, y), t)[1]; (np.minimum.at(t := x * 1, (j, i[:, None]), y), t)[1]
(np.add.at(t := j.astype("i1"), i, 100), t)[1]; (np.logical_or.at(t := x > 1, i, y > 1), t)[1]
(np.add.at(t := x * 1, y > 0, 2), t)[1]; (np.multiply.at(t := x * 1j, i, y), t)[1]
np.add.reduceat(x, [0, 3, 1, 1, 4]); np.maximum.reduceat(x, i.cumsum() // 4, 1); np.add.reduceat(j > 1, i.cumsum() // 4)
(operator.setitem(t := x * 1, i > 1, y[0]), t)[1]; (operator.setitem(t := x * 1, (..., j[0] > 1), 3), t)[1]
""")

TORCH_CASES = lines("""
x.gather(0, j[:3, :2]); x.take_along_dim(j, 1); x.index_select(1, i.int()); x[i][:, i]; x[i, i.flip(0)]
x.index_add(0, i, y, alpha=2); x.repeat(9, 1).index_add_(0, i, y); x.new_zeros(5, 4).index_add(1, j[0], y)
x.index_copy(0, i, y); x.index_fill(1, i - 2, 7); x.index_fill(0, i, y[0, 0]); x.index_put((i, j[:, 0]), y[:, 0])
x.index_put((j, i[:, None]), y, accumulate=True); x.repeat(9, 9).index_put_((i[:, None], j[0]), y, True)
x.scatter(1, j, y); x.scatter(0, j[:2, :3], 2.5); x.scatter(0, i[:, None].expand(5, 4), y); x.scatter_add(0, j, y)
(x * 1).scatter_add_(1, j[:, :1].expand(5, 3), y); x.detach().scatter(1, j, 2.0, reduce="multiply"); x.put(j, y, True)
x.put(j * 4, y); x.masked_scatter(j > 1, y); i.bincount(x[:, 0].detach(), 6); torch.bincount(i, minlength=4)
j.scatter_reduce(0, j, j - 9, "mean"); x.repeat_interleave(i.bincount(minlength=5), 0, output_size=5)
torch.segment_reduce(x, "sum", lengths=i.bincount(minlength=6))
torch.segment_reduce(x, "mean", offsets=i.cumsum(0) // 3, initial=1); F.embedding(j, x, scale_grad_by_freq=True)
torch.segment_reduce(x.detach(), "max", lengths=i.bincount(minlength=6), initial=0.5).sum(0) * y
F.embedding_bag(j.flatten(), x, i.cumsum(0) - i[0], mode="max", padding_idx=1)
F.embedding_bag(j.flatten(), x, i.cumsum(0) - i[0], mode="sum", per_sample_weights=y.flatten())
""")
for _how in ("sum", "prod", "mean", "amax", "amin"):
    for _self in (True, False):
        TORCH_CASES += [f"x.scatter_reduce(0, j, y, {_how!r}, include_self={_self})"]
        TORCH_CASES += [f"x.index_reduce(0, i, y, {_how!r}, include_self={_self})"] * (_how != "sum")


@pytest.mark.parametrize("text", NUMPY_CASES)
def test_numpys_functions(text):
    function, arguments = with_subscripts(text, np)
    assert_same(Interpreted(function)(*arguments), function(*arguments))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("text", TORCH_CASES)
def test_pytorchs_functions_and_their_gradients(text):
    function, (x, y, i, j) = with_subscripts(text, torch)
    faults = [differences(Interpreted(function)(x, y, i, j), function(x, y, i, j))]
    assert_none([*faults, *faults_of(lambda x, y: function(x, y, i, j), (x, y), rng_for(text), order=1)])


@pytest.mark.parametrize(
    ("library", "text"),
    [
        *((np, text) for text in ("x[i, j[:, 0] + 4]", "x[i][:, i - 8]", "x[i + 5][:, i]", "x[i, [0, 1]]")),
        *((np, text) for text in ("np.add.at(x * 1, i + 5, y)", "np.bincount(i + 2, minlength=2)")),
        *((np, text) for text in ("operator.setitem(x * 1, i - 9, y)", "np.add.reduceat(x, i + 5)")),
        *(
            (torch, text)
            for text in ("x.index_add(0, i - 4, y)", "x.scatter(1, j + 4, y)", "x.index_copy(0, i + 5, y)")
        ),
    ],
)
def test_subscripts_out_of_range_are_errors(library, text):
    function, arguments = with_subscripts(f"({text}, x * 2)[1]", library)
    with pytest.raises(IndexError, match="line 1"):
        Interpreted(function)(*arguments)


@pytest.mark.parametrize(
    ("operator", "ufunc"), [("+=", np.add), ("*=", np.multiply), ("min=", np.minimum), ("max=", np.maximum)]
)
def test_the_languages_scatters_and_their_gradients(operator, ufunc):
    program = fusec.compile(f"Y(n, u) = X(n, u); Y(To(e), u) {operator} M(e, u)")
    x, to, m = data(4, 2) + 0.5, np.array([3, 0, 3, 3, 1]), data(5, 2) * (np.arange(5) != 2)[:, None]
    assert_same(Interpreted(program.source)(x, to, m), reduce_at(ufunc)(x, m, to))
    how, index = {"+=": "sum", "*=": "prod"}.get(operator, f"a{operator[:3]}"), torch.tensor(to)[:, None].expand(5, 2)
    gradients = eager_vjp(lambda x, m: x.scatter_reduce(0, index, m, how), 2)(*map(torch.tensor, (x, m, x)))
    assert_same(Interpreted(fusec.vjp(program, (0, 2)).source)(x, to, m, x), gradients, tolerance=4)
    with pytest.raises(IndexError, match="dimension 0 of Y"):
        Interpreted(program.source)(x, to - 1, m)


@pytest.mark.gpu
def test_cupys_spellings(tier):
    cupy, cupyx = pytest.importorskip("cupy"), pytest.importorskip("cupyx")
    if not hasattr(cupyx, "scatter_add"):
        pytest.skip("this CuPy has no scatter_add")

    def function(x, i):
        cupyx.scatter_add(sums := cupy.zeros((4, 3)), i, x)
        cupy.maximum.at(sums, i[::-1], x)
        return sums[cupy.ix_(i, i[1:3])], cupy.add.reduceat(x, cupy.cumsum(i) // 3)

    arguments = cupy.asarray(data(5, 3)), cupy.asarray([3, 0, 2, 3, 3])
    assert_same(
        [each.get() for each in fusec.fuse(function)(*arguments)], [each.get() for each in function(*arguments)]
    )


def bodies_of(function, *arguments):
    (traced := Interpreted(function))(*arguments)
    return [op.body for op in live_ops(traced.traces[0].graph.ops, traced.traces[0].graph)]


@pytest.mark.parametrize("text", ["x[i][:, i]", "x[i[:, None], i]", "x.T[1:, i]", "x[np.ix_(i, i)]"])
def test_a_read_is_one_gather(text):
    function, arguments = with_subscripts(text, np)
    (body,) = bodies_of(function, *arguments)
    assert sum(isinstance(each, Gather) for each in accesses(body)) == 1


def test_constant_subscripts_without_repeats_need_no_search():
    bodies = bodies_of(lambda x, y: add(x, y, np.tril_indices(9)), data(9, 9), data(45))
    bodies += bodies_of(lambda x, y, j: add(x, y, (np.arange(90), j)), data(90, 2), data(90), np.zeros(90, int))
    assert [type(body) for body in bodies if isinstance(body, Scatter | Put)] == [Put, Put]


@pytest.mark.parametrize("key", ["i, 0", "1, j[0]", "i[:, None], 1:3", "3:0:-2, j"])
def test_an_assignment_through_a_view_is_a_put_in_the_whole_array(key):
    function, arguments = with_subscripts(f"(operator.setitem(t := x * 2, np.s_[{key}], 7), t)[1]", np)
    assert_same(Interpreted(function)(*arguments), function(*arguments))
    assert isinstance(bodies_of(function, *arguments)[-1], Put)


@pytest.mark.parametrize("rows", [3, 300])
def test_rows_without_terms_keep_their_bits(rows):
    x = -np.zeros((rows, 2))
    result = Interpreted(lambda x, i: reduce_at(np.add)(x, 1.0, i))(x, np.array([1, 1]))
    assert (result[1] == 2).all() and np.signbit(np.delete(result, 1, 0)).all()


def test_a_moving_slice_of_an_assignment_at_one_subscript():
    def function(x, i, start):
        (x := x * 1j)[i.max()] = 7
        return x[start : start + 2].real

    arguments = data(5, 4), np.array([0, 2]), 1
    assert_same(Interpreted(function)(*arguments), function(*arguments))


def written(statements):
    """A function of a and b that runs the statements on a copy of a. It has a mask m, and a mask r of the rows."""
    names = {"np": np}
    exec(f"def function(a, b):\n a, m = a * 1, b > 0; r = m[:, 1]; {statements}; return a", names)
    return names["function"]


@pytest.mark.parametrize(
    "statements",
    [
        "a[m] += 1",
        "a[a > 0] = a[a > 0] ** 0.5",
        "a[~m] = b[0, 0] / (a[~m] - 1) * b[~m].clip(-1, 1)",
        "a[r] *= b[0]; a[r, 0] *= -1; a[:, m[0]] = -b[:, m[0]]",
        "t = a[m]; a[...] = 5; u = t; u *= 2; a[m] = t",
    ],
)
def test_elementwise_steps_under_a_mask_of_data(statements):
    function, arguments = written(statements), (data(5, 4) + 0.5, data(5, 4, seed=1) + 0.5)
    assert_same(Interpreted(function)(*arguments), function(*arguments), tolerance=4)
    assert_none(faults_of(function, [*map(torch.tensor, arguments)], rng_for(statements), order=2))


@pytest.mark.parametrize(
    "statements",
    [
        "a = a[m]",
        "a[m] -= a[m].mean()",
        "a[m] = np.cumsum(a[m])",
        "a[m] = a[m[::-1]]",
        "a[r] *= b[r, 0]",
        "t = a[a > 0]; a[...] = a[::-1]; a[a > 0] = t",
    ],
)
def test_other_uses_of_a_mask_of_data_are_refused(statements):
    with pytest.raises(TypeError, match="a shape depends on it"):
        Interpreted(written(statements))(data(5, 4), data(5, 4, seed=1))


@pytest.mark.parametrize("view", ["a.diagonal()", "np.diag(a)[1:]", "np.broadcast_to(a, (5, 4)).T"])
@pytest.mark.parametrize("key", ["0", "[0, 1]"])
def test_numpys_read_only_views_are_not_written(view, key):
    with pytest.raises(ValueError, match="read-only"):
        Interpreted(written(f"{view}[{key}] = 1"))(data(5, 4), data(5, 4))


def test_the_gradient_of_a_segments_maximum_is_refused():
    gradient = fusec.vjp(lambda x, n: torch.segment_reduce(x, "max", lengths=n), 0)
    with pytest.raises(fusec.FusecError, match="use scatter_reduce"):
        Interpreted(gradient.source)(torch.ones(3), torch.tensor([3]), torch.ones(1))


ACCUMULATIONS = {
    "at": lambda v, i, x: np.add.at(v, i, x),
    "slice": lambda v, i, x: np.add.at(v[:, :2], i, x),
    "flat": lambda v, i, x: np.add.at(v.reshape(-1), 2 * i[:, None] + np.arange(2), x),
}


@pytest.mark.parametrize(("rows", "count"), [(20, 60), (3000, 40), (20000, 300)])
@pytest.mark.parametrize("way", [*ACCUMULATIONS, "language"])
def test_an_accumulation_leaves_an_arguments_other_rows_alone(way, rows, count):
    """Any arithmetic would make a signalling NaN quiet."""
    i, x = np.random.default_rng(0).integers(0, rows // 2, count // 2).repeat(2) * 2, data(count, 2)
    v = np.zeros((rows, 2))
    v.view(np.int64)[1::2] = 0x7FF0000000000001
    np.add.at(want := v.copy(), i, x)
    with interpreting():
        if way == "language":
            fusec.compile("Y(To(e), u) += M(e, u)")(i, x, out=v)
        else:
            fusec.fuse(ACCUMULATIONS[way])(v, i, x)
    assert v.tobytes() == want.tobytes()


@pytest.mark.parametrize("way", ACCUMULATIONS)
def test_a_few_updates_need_no_table_of_all_rows(way):
    plan = fusec.fuse(ACCUMULATIONS[way]).plan(
        np.empty((4_000_000, 2), "f4"), np.arange(2000), np.ones((2000, 2), "f4")
    )
    assert plan.workspace_bytes < 4_000_000


@pytest.mark.gpu
def test_a_row_with_half_of_all_terms_on_a_gpu():
    cupy, i, x = pytest.importorskip("cupy"), np.random.default_rng(0).integers(0, 4, 3000), data(3000, 3)
    i[::2], want = 2, np.zeros((6, 3))
    np.add.at(want, i, x)
    with interpreting():
        fusec.fuse(ACCUMULATIONS["at"])(v := cupy.asarray(0 * want), cupy.asarray(i), cupy.asarray(x))
    assert_same(v.get(), want)


def test_both_tiers(device, tier):
    def assemble(v, i, j, block):
        v = v * 2
        v[i[:, None], i] += block
        np.maximum.at(v, (j, 0), block[0])
        np.add.at(total := np.zeros((9, 6)), j, v[i][:, j])
        return v, total

    arguments = data(9, 9), np.array([3, 0, 3, -1, 8, 5]), np.array([1, 1, 1, 7, 0, 1]), data(6, 6)
    assert_same([*map(device.get, fusec.fuse(assemble)(*map(device.put, arguments)))], assemble(*arguments))
