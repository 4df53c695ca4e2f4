"""What an integration can rely on."""

import numpy as np

from fusec.frontend.einsum.source import EinsumSource
from fusec.runtime.dispatch.dispatcher import Dispatcher
from fusec.runtime.options import Options


def test_only_calls_that_match_no_bound_call_take_the_route():
    routed = []

    def route(dispatcher, arguments, out, args, kwargs):
        routed.append(dispatcher)
        return dispatcher.run_settled(arguments, out)

    a, square = np.arange(5.0), Dispatcher(EinsumSource("i,i->i"), Options(), "C", route)
    derived = square.derived(square.source, square.options)
    for dispatcher in (square, square, square, derived, derived):
        assert np.array_equal(dispatcher(a, a), a * a)
    square.run([a[:3], a[:3]])
    assert routed == [square, derived]
