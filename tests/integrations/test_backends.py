"""fusec as the backend of opt_einsum, cotengra, autoray and quimb, and their contractions inside a fused function."""

from contextlib import nullcontext

import numpy as np
import opt_einsum
import pytest

import fusec
from tests.conformance.differences import DIFFERENCES
from tests.kits.interpreted import Interpreted, assert_same, data
from tests.kits.runtime_kit import ROOT, run_python
from tests.kits.tiers_kit import interpreting

autoray, cotengra = pytest.importorskip("autoray"), pytest.importorskip("cotengra")

NETWORK, SHAPES = "ab,bcd,de,efa,cg->gf", [(3, 4), (4, 5, 2), (2, 3), (3, 6, 3), (5, 4)]
ARRAYS = [data(*shape) for shape in SHAPES]
TREE = cotengra.einsum_tree(NETWORK, *SHAPES)
SLICED = TREE.remove_ind("b").remove_ind("g")
PROJECTED = TREE.remove_ind("b", project=1).remove_ind("g", project=2).remove_ind("e")


@pytest.fixture(params=["numpy", "torch"])
def arrays(request):
    if request.param == "numpy":
        return ARRAYS
    return [pytest.importorskip("torch").tensor(each, requires_grad=True) for each in ARRAYS]


def assert_same_with_gradients(got, wanted, arrays):
    assert type(got) is type(wanted)
    assert_same(got, wanted, tolerance=1e4)
    if hasattr(wanted, "grad_fn"):
        grad = pytest.importorskip("torch").autograd.grad
        ours, theirs = (grad((each**2).sum(), arrays, materialize_grads=True) for each in (got, wanted))
        assert_same(ours, theirs, tolerance=1e4)


def with_constants(make):
    def prepared(arrays):
        fixed = [each.detach() if hasattr(each, "detach") else each for each in arrays[1:3]]
        expression = make(NETWORK, SHAPES[0], *fixed, *SHAPES[3:], constants=[1, 2])
        return lambda arrays, backend: expression(arrays[0], *arrays[3:], backend=backend)

    return prepared


def expression_of(make, **keywords):
    expression = make(NETWORK, *SHAPES, **keywords)
    return lambda arrays, backend: expression(*arrays, backend=backend)


def shared(arrays, backend):
    with opt_einsum.shared_intermediates() as cache:
        first = opt_einsum.contract(NETWORK, *arrays, backend=backend)
        count = len(cache)
        second = opt_einsum.contract(NETWORK, *arrays, backend=backend)
    assert len(cache) == count
    return first + second


def stripped(arrays, backend):
    mantissa, exponent = TREE.contract(arrays, backend=backend, strip_exponent=True)
    return mantissa * 10**exponent


def slice_by_slice(arrays, backend):
    return SLICED.gather_slices([SLICED.contract_slice(arrays, n, backend=backend) for n in range(SLICED.nslices)])


def in_context(arrays, backend):
    with autoray.backend_like(backend):
        return autoray.do("tanh", autoray.do("tensordot", arrays[0], arrays[1], 1) / 20)


def in_namespace(arrays, backend):
    xp = autoray.get_namespace(backend or arrays[0])
    return xp.tensordot(arrays[0], arrays[1], 1) / xp.linalg.norm(arrays[2])


CALLS = {
    "opt_einsum": lambda arrays, backend: opt_einsum.contract(NETWORK, *arrays, backend=backend),
    "opt_einsum's expression": expression_of(opt_einsum.contract_expression),
    "shared intermediates": shared,
    "cotengra": lambda arrays, backend: cotengra.einsum(NETWORK, *arrays, backend=backend),
    "given a tree": lambda arrays, backend: cotengra.einsum(NETWORK, *arrays, optimize=SLICED, backend=backend),
    "ncon": lambda arrays, backend: cotengra.ncon(arrays[:2], [[-2, 1], [1, -1, -3]], backend=backend),
    "nothing to sum": lambda arrays, backend: cotengra.einsum("aa->a", arrays[0][:, :3], backend=backend),
    "tree": lambda arrays, backend: TREE.contract(arrays, backend=backend),
    "sliced tree": lambda arrays, backend: SLICED.contract(arrays, backend=backend),
    "projected tree": lambda arrays, backend: PROJECTED.contract(arrays, backend=backend),
    "new tree": lambda arrays, backend: cotengra.einsum_tree(NETWORK, *SHAPES).contract(arrays, backend=backend),
    "slice by slice": slice_by_slice,
    "stripped exponent": stripped,
    "cotengra's expression": expression_of(cotengra.einsum_expression),
    "sliced expression": expression_of(cotengra.einsum_expression, optimize=SLICED),
    "autoray": lambda arrays, backend: autoray.do("einsum", NETWORK, *arrays, like=backend),
    "autoray's context": in_context,
    "autoray's namespace": in_namespace,
}
WITH_CONSTANTS = {
    "opt_einsum's constants": with_constants(opt_einsum.contract_expression),
    "cotengra's constants": with_constants(cotengra.einsum_expression),
}


def call_named(name, arrays):
    return CALLS.get(name) or WITH_CONSTANTS[name](arrays)


@pytest.mark.parametrize("name", [*CALLS, *WITH_CONSTANTS])
def test_as_a_backend(name, arrays):
    call = call_named(name, arrays)
    with interpreting():
        before, got = fusec.cache_info().interpreted, call(arrays, "fusec")
        assert fusec.cache_info().interpreted > before
        assert_same_with_gradients(got, call(arrays, None), arrays)


@pytest.mark.parametrize("name", [*CALLS, *WITH_CONSTANTS])
def test_inside_a_fused_function(name, arrays):
    call = call_named(name, arrays)
    with interpreting():
        for backend in (None, "fusec"):
            before, got = fusec.cache_info().interpreted, fusec.fuse(call)(arrays, backend)
            assert fusec.cache_info().interpreted == before + 1
            assert_same_with_gradients(got, call(arrays, None), arrays)


@pytest.mark.parametrize("is_fused", [False, True])
def test_on_compiled_code(is_fused, arrays):
    tree = cotengra.einsum_tree("ab,bcd,de->eca", *SHAPES[:3]).remove_ind("c")
    contract = fusec.fuse(tree.contract) if is_fused else tree.contract
    assert_same_with_gradients(contract(arrays[:3], backend="fusec"), tree.contract(arrays[:3]), arrays[:3])


def test_a_lone_operand_keeps_its_library_and_its_gradients(arrays):
    def call(arrays):
        return cotengra.einsum("ab->ab", arrays[0], backend="fusec") + cotengra.einsum("ba", arrays[0].T)

    with interpreting():
        for function in (call, fusec.fuse(call)):
            assert_same_with_gradients(function(arrays), 2 * arrays[0], arrays[:1])


def test_an_exponent_is_stripped_from_slices():
    with interpreting():
        assert_same(
            SLICED.contract(ARRAYS, backend="fusec", strip_exponent=True),
            SLICED.contract(ARRAYS, strip_exponent=True),
            tolerance=1e4,
        )


def test_a_tree_that_changes_is_traced_again():
    tree = TREE.copy()
    fused = Interpreted(lambda arrays: tree.contract(arrays))
    for change in (lambda: None, lambda: tree.remove_ind_("b", project=2), lambda: tree.restore_ind_("b")):
        change()
        assert_same([fused(ARRAYS), fused(ARRAYS)], [tree.contract(ARRAYS)] * 2)
        assert len(fused.traces) <= 3


def test_slices_add_no_steps_to_a_trace():
    whole, sliced = Interpreted(TREE.contract), Interpreted(SLICED.contract)
    assert_same(sliced(ARRAYS), whole(ARRAYS))
    assert len(sliced.traces[0].graph.ops) == len(whole.traces[0].graph.ops)


def test_a_tree_gives_the_path_of_an_einsum_in_a_fused_function():
    fused = Interpreted(lambda *arrays: fusec.einsum(NETWORK, *arrays, optimize=SLICED))
    assert_same(fused(*ARRAYS), np.einsum(NETWORK, *ARRAYS))


def test_a_function_that_is_registered_with_autoray_is_followed():
    scale = [2.0]
    autoray.register_function("numpy", "scaled_for_a_test", lambda x: x * scale[0])
    fused = Interpreted(lambda x: autoray.do("scaled_for_a_test", x))
    assert_same(fused(ARRAYS[0]), ARRAYS[0] * 2)
    scale[0] = 3.0
    assert_same(fused(ARRAYS[0]), ARRAYS[0] * 3)


def test_opt_einsum_still_gives_numpys_views_in_a_fused_function():
    def function(a):
        copy = a.copy()
        opt_einsum.contract_expression("ii->i", a.shape)(copy)[:] = 0
        return copy

    assert_same(Interpreted(function)(data(3, 3)), function(data(3, 3)))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda arrays: SLICED.contract(arrays, strip_exponent=True), "cannot branch"),
        (lambda arrays: TREE.remove_ind_("b").contract(arrays), "cannot change"),
        (lambda arrays: cotengra.utils.make_arrays_from_eq("a,a")[0] * arrays[0].sum(), "random numbers"),
        (lambda arrays: arrays[0] + autoray.do("random.normal", size=4, like=arrays[0]), "random numbers"),
        (lambda arrays: autoray.set_backend("numpy"), "a setting"),
    ],
)
def test_what_cannot_be_traced_is_refused_at_its_line(function, cause):
    with pytest.raises(fusec.FusecError, match=f"test_backends.py.*{cause}"):
        Interpreted(function)(ARRAYS)
    assert not TREE.sliced_inds


def test_quimb(arrays):
    qtn = pytest.importorskip("quimb.tensor")
    network = qtn.TensorNetwork(map(qtn.Tensor, arrays, map(tuple, NETWORK.partition("->")[0].split(","))))
    wanted = network.contract().data
    for context, keywords in ((qtn.contract_backend("fusec"), {}), (nullcontext(), {"backend": "fusec"})):
        with interpreting():
            before = fusec.cache_info().interpreted
            with context:
                got = network.contract(**keywords).data
            assert fusec.cache_info().interpreted > before
            assert_same_with_gradients(got, wanted, arrays)
        wanted = network.contract().data


def test_only_autoray_is_given_other_functions():
    assert not hasattr(fusec, "stack")
    assert_same(autoray.do("stack", ARRAYS[:1] * 2, like="fusec"), np.stack(ARRAYS[:1] * 2))
    with pytest.raises(ImportError, match="no_such_function"):
        autoray.do("no_such_function", ARRAYS[0], like="fusec")


def test_the_backend_needs_no_import_and_the_import_brings_no_library():
    run_python("-c", "import sys, fusec; assert not {'autoray', 'cotengra', 'quimb'} & set(sys.modules)")
    run_python("-c", "import autoray; assert autoray.do('abs', -2, like='fusec') == 2")


def test_each_difference_from_numpy_is_documented():
    page = (ROOT / "docs/backends.md").read_text("utf8")
    assert all(f"\n| {each.row} |" in page for each in DIFFERENCES)
