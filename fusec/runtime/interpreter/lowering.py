"""Turns a Graph's Ops into steps, for its exact numbers."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from math import prod
from typing import TYPE_CHECKING

from fusec.ir.dtypes import DType
from fusec.ir.expr import Apply, Expr, Var, factors_of, identity
from fusec.ir.graph import Graph, Op, Put, Read, Scatter, SparseTerm, Tensor, accesses, indices_in
from fusec.ir.graph.in_place import spent_rest
from fusec.runtime.interpreter import boundary, idioms, scans, scatters, sparse
from fusec.runtime.interpreter.builder import Builder
from fusec.runtime.interpreter.contractions import Epilogue
from fusec.runtime.interpreter.expressions import Expressions
from fusec.runtime.interpreter.outline import Scaling, outline_of, scalings_of
from fusec.runtime.interpreter.products import Products
from fusec.runtime.interpreter.reads import Form, Stored, readable
from fusec.runtime.interpreter.reductions import reduce
from fusec.runtime.interpreter.steps import (
    NO_AXIS,
    STREAM,
    WORKSPACE,
    Array,
    Axis,
    Buffer,
    Scalar,
    Step,
    Value,
    View,
    dense_strides,
)

if TYPE_CHECKING:
    from fusec.passes.rewrite.strategies import Strategy


class Lowering:
    """The slots after the stream's hold the graph's inputs and then its outputs."""

    def __init__(self, graph: Graph, builder: Builder, strategy: Strategy | None, scales: bool) -> None:
        self._graph, self._builder = graph, builder
        self._outline = outline_of(graph.ops, graph.outputs)
        self._scans, ops = self._short_scans(), graph.ops
        if self._scans:  # what only chose their terms is then dead
            ops = tuple([replace(op, body=scan.term) if (scan := self._scans.get(op.out.name)) else op for op in ops])
            self._outline = outline_of(ops, graph.outputs)
        self._scalings = scalings_of(ops, graph.outputs) if scales else {}
        self._holders = holders = Counter[Buffer]()
        """How many tensors lie in each buffer."""
        self._products = Products(builder, strategy, self._outline.shares)
        self._destinations: dict[str, Stored] = {}
        """The memory of each tensor that is written straight to an output."""
        self._raw = raw = dict[str, Stored]()
        """The inputs and outputs that go through a copy."""
        self.factors: list[int] = []
        """The slots of the alphas and betas that a library applies. It would not give NaN for 0 times NaN."""

        def load(tensor: Tensor) -> Stored:
            copy = boundary.read(builder, raw[tensor.name], graph.views[tensor.name])
            holders[copy.buffer] += 1
            return copy

        self._expressions = Expressions(graph, builder, load)
        self._named = self._expressions.named
        for number, each in enumerate((*graph.inputs, *graph.outputs)):
            slot, is_output = STREAM + 1 + number, number >= len(graph.inputs)
            if isinstance(each, Var):
                self._named[each.name] = Scalar(each.dtype, None, slot)
                continue
            view, shape = graph.views[each.name], graph.shape(each)
            buffer = Buffer(prod(shape) * each.dtype.itemsize, slot, None, view.alignment)
            stored = Stored(buffer, 0, each.dtype, shape, view.strides)
            is_usable = boundary.is_usable(stored, view, is_output and not builder.backend.has_negative_strides)
            (raw if not is_usable else self._destinations if is_output else self._named)[each.name] = stored

    def run(self) -> None:
        for output in self._graph.outputs:
            if (over := self._graph.views[output.name].over) and output.name in self._destinations:
                self._overwrite(output, over)
        for op in self._outline.copies:
            self._forward(op)
        for op in self._outline.ops:
            if op.out.name not in self._named:  # else it was the epilogue of a product
                self._lower(op)
            if raw := self._raw.get(op.out.name):
                boundary.write(self._builder, self._expressions.stored(op.out), raw, self._graph.views[op.out.name])

    def _overwrite(self, output: Tensor, over: str) -> None:
        """The Puts that make an output of the input in whose memory it lies store nothing but their own elements."""
        if isinstance(memory := self._named.get(over), Stored):
            for op in reversed(self._outline.ops):
                if op.out == output and isinstance(op.body, Put) and isinstance(op.body.rest, Read):
                    self._destinations[output.name], output = memory, op.body.rest.tensor

    def _short_scans(self) -> dict[str, idioms.Running]:
        found, extents = {}, self._graph.extents
        for op in self._outline.ops if self._outline.scans else ():
            scan = self._outline.scans.get(op.out.name)
            if scan and 1 < extents[scan.place.size] == extents[op.summed[0].size] <= scans.MOST_TERMS:
                found[op.out.name] = scan
        return found

    def _forward(self, op: Op) -> None:
        """Where an output only permutes a temporary, the temporary is written to the output's memory."""
        assert isinstance(op.body, Read)
        source, destination = op.body.tensor, self._destinations.get(op.out.name)
        if destination and source.name not in self._graph.views and source.name not in self._destinations:
            places = [op.free.index(subscript.terms[0][0]) for subscript in op.body.subscripts]
            shape, strides = [destination.shape[at] for at in places], [destination.strides[at] for at in places]
            if tuple(shape) == self._graph.shape(source):
                self._destinations[source.name] = destination._replace(shape=shape, strides=strides)

    def _into(self, op: Op, free: list[Axis]) -> Array | None:
        if not (stored := self._destinations.get(op.out.name)):
            return None
        strides = {axis: stride for axis, stride in zip(free, stored.strides) if axis != NO_AXIS}
        return Array(stored.buffer, 0, stored.dtype, strides)

    def _lower(self, op: Op) -> None:
        builder, expressions, dtype, shape = self._builder, self._expressions, op.out.dtype, self._graph.shape(op.out)
        if not all(shape):
            self._named[op.out.name] = Stored(Buffer(0), 0, dtype, shape, [0] * len(shape))
            return
        free = [*map(expressions.axis, op.free)]
        summed = [axis for axis in map(expressions.axis, op.summed) if axis != NO_AXIS]
        builder.written_order = [axis for axis in free if axis != NO_AXIS] + summed
        expressions.begin_op()
        into, earlier = self._into(op, free), len(builder.steps)
        value: Value
        if isinstance(op.body, Put):
            value = self._put(op, op.body, free, summed, into)
        elif not builder.volume(summed):
            value = builder.constant(identity(op.reducer, dtype).value, dtype)
        elif scan := self._scans.get(op.out.name):
            terms = builder.stored(expressions.value(op.body))
            result = into or builder.temporary(dtype, [axis for axis in free if axis != NO_AXIS])
            value = scans.scan(builder, op.reducer, terms, summed[0], result, expressions.axis(scan.place))
        elif isinstance(op.body, Scatter):
            value = self._rows(op.body, free, summed).scatter(op.reducer, expressions.value(op.body.value), into)
        elif isinstance(op.body, SparseTerm):
            value = sparse.sparse_sum(op, op.body, builder, expressions)
        elif summed and op.reducer == "add":
            scaling = self._scalings.get(op.out.name)
            epilogue = scaling and self._epilogue(scaling, op, free)
            value = self._products.add([*map(self._factor, factors_of(op.body))], summed, into, epilogue)
            if scaling and epilogue and value is epilogue.into:
                self.factors += [x.slot for x in epilogue[1:3] if isinstance(x, Scalar) and x.slot is not None]
                op = scaling.op
        elif summed:
            value = reduce(builder, op.reducer, expressions.value(op.body), summed, into)
        elif op.summed and op.reducer == "add" and dtype.kind in "fc":  # the sum of the one term -0 is +0
            value = builder.apply("add", [expressions.value(op.body), builder.constant(0, dtype)], dtype, into)
        else:
            value = expressions.value(op.body, self._taken_over(self._outline.updates.get(op.out.name), free) or into)
        if into and value is not into:
            value = builder.copy(value, into)
        if into and not op.summed and len(builder.steps) > earlier:
            value = self._moved_to_output(op, into, builder.steps[earlier:]) or value
        if isinstance(value, Array):
            self._holders[value.buffer] += 1
            strides = [value.strides.get(axis, 0) for axis in free]
            self._named[op.out.name] = Stored(value.buffer, value.offset, value.dtype, shape, strides)
        else:
            self._named[op.out.name] = value

    def _taken_over(self, old: Read | None, free: list[Axis]) -> Array | None:
        """The memory of a temporary that is read for the last time, if it has that to itself."""
        if not old or not isinstance(stored := self._named[old.tensor.name], Stored):
            return None
        buffer, axes = stored.buffer, [axis for axis in free if axis != NO_AXIS]
        if buffer.slot != WORKSPACE or self._holders[buffer] != 1 or min(stored.strides, default=0) < 0:
            return None
        if buffer in self._expressions.shared:
            return None
        array = self._builder.stored(self._expressions.value(old))
        is_dense = (array.strides, buffer.size) == dense_strides(array.order, self._builder.extents, old.dtype.itemsize)
        if not is_dense or len(array.strides) != len(axes):
            return None
        self._holders[buffer] -= 1
        return array

    def _moved_to_output(self, op: Op, into: Array, steps: list[Step]) -> Array | None:
        """If the last step copies a whole temporary to an output that lies like it, the temporary moves there."""
        (*others, step), output = steps, into.buffer
        source, target = step.operands[0], step.operands[-1]
        if step.name != "copy" or not (isinstance(source, View) and isinstance(target, View)):
            return None
        own = source.buffer
        is_alike = source[1:] == target[1:] and own.size == output.size and own.alignment <= output.alignment
        is_whole = prod(source.shape) * source.dtype.itemsize == own.size
        if own.slot != WORKSPACE or not (is_alike and is_whole) or self._may_read_old_output(op):
            return None
        if any(isinstance(x, View) and x.buffer is output for other in others for x in other.operands):
            return None  # that step would overwrite the temporary
        self._builder.steps.pop()
        own.slot = output.slot
        self._destinations |= {
            name: x._replace(buffer=own) for name, x in self._destinations.items() if x.buffer is output
        }
        return into._replace(buffer=own)

    def _may_read_old_output(self, op: Op) -> bool:
        graph = self._graph
        tensors = [access.tensor for access in accesses(op.body) if isinstance(access, Read)]
        return any(each.name in graph.views and graph.shape(each) == graph.shape(op.out) for each in tensors)

    def _rows(self, body: Scatter | Put, free: list[Axis], summed: list[Axis]) -> scatters.Rows:
        expressions = self._expressions
        places = [expressions.axis(indices_in(place)[0]) for place in body.places]
        keys = [(place, expressions.value(key)) for place, key in zip(places, body.keys)]
        return scatters.Rows(self._builder, keys, [axis for axis in free if axis != NO_AXIS], summed)

    def _put(self, op: Op, put: Put, free: list[Axis], summed: list[Axis], into: Array | None) -> Array:
        builder, expressions, axes = self._builder, self._expressions, [axis for axis in free if axis != NO_AXIS]
        # They may read the old values of the result's memory.
        stores = builder.volume(summed) and (self._rows(put, free, summed), expressions.value(put.value))
        if not into and isinstance(put.rest, Read) and spent_rest(op, self._graph):
            into = self._taken_over(put.rest, free)
        result = builder.copy(expressions.value(put.rest), into or builder.temporary(op.out.dtype, axes))
        return stores[0].put(stores[1], result) if stores else result

    def _epilogue(self, scaling: Scaling, product: Op, free: list[Axis]) -> Epilogue | None:
        op, builder = scaling.op, self._builder
        alpha, beta = [self._expressions.value(each) if each else None for each in (scaling.alpha, scaling.beta)]
        if any(each and (isinstance(each, Array) or each.constant == 0) for each in (alpha, beta)):
            return None
        if self._graph.shape(op.out) != self._graph.shape(product.out) or op.out.dtype.kind not in "fc":
            return None
        old = None
        if scaling.old:
            own = {index: () if axis == NO_AXIS else ((axis, 1),) for index, axis in zip(op.free, free)}
            forms = [Form(own[subscript.terms[0][0]]) for subscript in scaling.old.subscripts]
            old = readable(builder, self._expressions.stored(scaling.old.tensor).at(forms))
        into = self._into(op, free) or builder.temporary(op.out.dtype, [axis for axis in free if axis != NO_AXIS])
        return Epilogue(into, alpha, beta, old)

    def _factor(self, factor: Expr) -> Value:
        """A GPU's libraries widen halves themselves."""
        if self._builder.backend.scales and isinstance(factor, Apply) and factor.dtype is DType.FLOAT32:
            match factor:
                case Apply("cast", (half,)) if half.dtype.is_half:
                    return self._expressions.value(half)
        return self._expressions.value(factor)
