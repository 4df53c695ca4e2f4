"""Seeded random Graphs on small whole numbers, whose results are exact in any order of evaluation.

graph, arguments = random_case(seed)
expected = evaluate(graph, arguments)
outputs = empty_outputs(graph)
rewritten = rewrite(graph)
rebound_inputs(graph, rewritten, arguments), rebound_outputs(graph, rewritten, outputs)  # the same memory
"""

import math
import random
from dataclasses import replace

import numpy as np

from fusec.ir.dtypes import DType
from fusec.ir.expr import Const, Var, apply, cast, product
from fusec.ir.graph import Affine, Gather, Position, Put, Scatter, Tensor, View, read
from fusec.ir.graph.builder import GraphBuilder
from fusec.ir.graph.evaluate import evaluate

REAL = (DType.FLOAT64, DType.FLOAT32, DType.INT32)
LARGEST_INPUT = 2


def random_case(
    seed, dtypes=REAL, largest_extent=6, smallest_extent=1, steps=5, largest_volume=20_000, raw=False, indexed=False
):
    """A graph with its views, and its arguments.

    It has up to `steps` steps, none over more than `largest_volume` points. With `raw`, some arrays are misaligned or
    byte-swapped. Half dtypes are stored only: the arithmetic is in float32.
    With `indexed`, half of the steps are gathers, Scatters and Puts.
    """
    maker = _Maker(seed, dtypes, range(smallest_extent, largest_extent + 1), largest_volume, raw)
    return maker.run(steps, indexed)


def view_of(array):
    address = array.__array_interface__["data"][0]
    return View(array.strides, math.gcd(address, 16), not array.dtype.isnative)


def with_views(graph, arguments, outputs=None):
    """The graph with the views of these arrays. Outputs are C-contiguous unless given."""
    outputs = outputs or [np.empty(graph.shape(tensor), tensor.dtype.numpy) for tensor in graph.outputs]
    pairs = zip((*graph.inputs, *graph.outputs), (*arguments, *outputs), strict=True)
    return replace(graph, views={each.name: view_of(array) for each, array in pairs if isinstance(each, Tensor)})


def empty_outputs(graph):
    """An array for each output, laid out as its view says, in an allocation full of the byte 0x7f."""
    return [_allocate(graph.shape(tensor), tensor.dtype.numpy, graph.views[tensor.name]) for tensor in graph.outputs]


def allocation(array):
    """The whole allocation that `array` lies in as flat bytes, and the offset of its first element."""
    root = array
    while isinstance(root.base, np.ndarray):
        root = root.base
    flat = root.reshape(-1, order="A").view(np.uint8)
    return flat, array.__array_interface__["data"][0] - flat.__array_interface__["data"][0]


def rebound_inputs(graph, rewritten, arguments):
    """The arguments of `rewritten`, in the memory of the arguments of `graph`."""
    values = {}
    for each, value in zip(graph.inputs, arguments, strict=True):
        values[each.name] = value
        if isinstance(each, Var) and each.dtype.kind == "c":
            values |= {f"{each.name}_re": value.real, f"{each.name}_im": value.imag}
    return [
        _seen_as(each, rewritten, values[each.name]) if isinstance(each, Tensor) else values[each.name]
        for each in rewritten.inputs
    ]


def rebound_outputs(graph, rewritten, outputs):
    """The outputs of `rewritten`, in the memory of the outputs of `graph`."""
    arrays = {tensor.name: array for tensor, array in zip(graph.outputs, outputs, strict=True)}
    return [_seen_as(tensor, rewritten, arrays[tensor.name]) for tensor in rewritten.outputs]


def evaluate_rewritten(graph, rewritten, arguments):
    """The outputs of `graph`, as `rewritten` computes them."""
    outputs = empty_outputs(graph)
    results = evaluate(rewritten, rebound_inputs(graph, rewritten, arguments))
    for target, result in zip(rebound_outputs(graph, rewritten, outputs), results, strict=True):
        target[...] = result
    return outputs


def _seen_as(tensor, graph, array):
    view, shape = graph.views[tensor.name], graph.shape(tensor)
    dtype = tensor.dtype.numpy.newbyteorder() if view.swapped else tensor.dtype.numpy
    return np.ndarray(shape, dtype, *allocation(array), view.strides) if array.size else np.empty(shape, dtype)


def _allocate(shape, dtype, view):
    reaches = [stride * max(extent - 1, 0) for extent, stride in zip(shape, view.strides)]
    memory = np.full(sum(map(abs, reaches)) + dtype.itemsize + 64, 0x7F, np.uint8)
    offset = 16 - sum(reach for reach in reaches if reach < 0)
    offset += (view.alignment - memory.ctypes.data - offset) % 16
    return np.ndarray(shape, dtype.newbyteorder() if view.swapped else dtype, memory, offset, view.strides)


class _Maker:
    """Each step defines a tensor from the last one, and from earlier ones and new inputs.

    `bounds` holds the largest magnitude that each tensor can reach. A step that could leave the exact range of its
    dtype is preceded by a clamp.
    """

    def __init__(self, seed, dtypes, extents, largest_volume, raw):
        self.random, self.values = random.Random(seed), np.random.default_rng(seed)
        self.stored = self.random.choice(dtypes)
        self.dtype = self.stored.arithmetic
        self.dtypes, self.extents, self.largest_volume, self.raw = dtypes, extents, largest_volume, raw
        self.builder, self.arguments, self.bounds = GraphBuilder(), [], {}

    def run(self, steps, indexed):
        indices = self.more_indices([], self.random.randint(1, 4))
        tensors = [self.array([self.extent_of(index) for index in indices])]
        kinds = [self.contraction] * 5 + [self.elementwise] * 3 + [self.reduction, self.view, self.window, self.gather]
        kinds += [self.gather, self.scatter, self.scatter, self.put] * 3 * indexed
        for _ in range(self.random.randint(1, steps)):
            source = tensors[-1] if self.chance(0.8) else self.random.choice(tensors)
            tensors.append(self.random.choice(kinds)(self.tamed(source), tensors))
        outputs = [tensor for tensor in tensors[1:-1] if self.chance(0.25)] + tensors[-1:]
        graph = self.builder.finish([self.stored_form(tensor) for tensor in outputs])
        graph = with_views(graph, self.arguments, [self.layout(graph.shape(t), t.dtype, 0.75) for t in graph.outputs])
        return graph, self.arguments

    def chance(self, probability):
        return self.random.random() < probability

    def extent_of(self, index):
        return self.builder.extents[index.size]

    def more_indices(self, present, count):
        """Up to `count` new indices that keep an Op within the largest volume."""
        room = self.largest_volume // max(1, math.prod(max(1, self.extent_of(index)) for index in present))
        indices = []
        for _ in range(count):
            if fitting := [extent for extent in self.extents if extent <= room]:
                indices.append(self.builder.index(self.random.choice(fitting)))
                room //= max(1, self.extent_of(indices[-1]))
        return indices

    def some(self, items, probability):
        chosen = [item for item in items if self.chance(probability)]
        if self.chance(0.5):
            self.random.shuffle(chosen)
        return chosen

    def layout(self, shape, dtype, plain):
        """An empty array: C-contiguous with probability `plain`, else permuted, padded, stepped, reversed or offset."""
        is_plain, size = self.chance(plain), dtype.itemsize
        order = list(range(len(shape)))
        if not is_plain and self.chance(0.5):
            self.random.shuffle(order)
        is_raw = self.raw and dtype is not DType.BFLOAT16 and self.chance(0.5)
        strides, step = [0] * len(shape), size + (is_raw and self.chance(0.3))
        for axis in reversed(order):
            step *= 1 if is_plain or self.chance(0.85) else 2
            strides[axis] = step if is_plain or self.chance(0.8) else -step
            step *= max(1, shape[axis]) + (not is_plain and self.chance(0.25))
        alignment = self.random.choice([1, 16]) if is_raw else 16 if is_plain else self.random.choice([size, 16])
        return _allocate(shape, dtype.numpy, View(tuple(strides), alignment, is_raw and self.chance(0.5)))

    def numbers(self, shape, dtype, low=-LARGEST_INPUT, high=LARGEST_INPUT):
        real, imaginary = self.values.integers(0 if dtype.kind in "ub" else low, high + 1, (2, *shape))
        return np.asarray(real + 1j * imaginary if dtype.kind == "c" else real).astype(dtype.numpy)

    def array(self, shape, dtype=None, **limits):
        if dtype is None:
            others = [each for each in self.dtypes if each.kind in (self.dtype.kind, "f" * (self.dtype.kind == "c"))]
            dtype = self.stored if self.chance(0.8) else self.random.choice(others)
        array = self.layout(shape, dtype, 0.6)
        array[...] = self.numbers(shape, dtype, **limits)
        if shape and array.size and self.chance(0.05):
            array = np.broadcast_to(array[:1], shape)
        self.arguments.append(array)
        tensor = self.builder.array(dtype, shape)
        self.bounds[tensor] = 2 * LARGEST_INPUT if dtype.kind == "c" else LARGEST_INPUT
        return tensor

    def scalar(self):
        value = self.numbers((), self.dtype, -1, 1).item()
        if self.chance(0.4):
            self.arguments.append(value)
            return self.builder.scalar(self.dtype)
        return self.builder.number(value, self.dtype) if self.chance(0.3) else Const(value, self.dtype)

    def element(self, tensor, subscripts):
        return cast(read(tensor, *subscripts), self.dtype)

    def whole(self, tensor):
        indices = [self.builder.index(extent) for extent in self.builder.shape(tensor)]
        return indices, self.element(tensor, indices)

    def operand(self, indices, tensors):
        """An element at `indices` of an earlier tensor that fits, in any order of its axes, or else of a new input."""
        extents = [self.extent_of(index) for index in indices]
        fitting = [t for t in tensors if sorted(self.builder.shape(t)) == sorted(extents) and self.bounds[t] <= 8]
        tensor = self.random.choice(fitting) if fitting and self.chance(0.5) else self.array(extents)
        left = list(indices)
        shape = self.builder.shape(tensor)
        value = self.element(tensor, [left.pop([*map(self.extent_of, left)].index(extent)) for extent in shape])
        if self.dtype.kind == "c" and self.chance(0.3):
            value = apply("conjugate", value)
        return value, self.bounds[tensor]

    def define(self, bound, free, body, summed=(), reducer="add"):
        tensor = self.builder.define(free, body, summed, reducer)
        self.bounds[tensor] = bound * (math.prod(map(self.extent_of, summed)) if reducer == "add" else 1)
        return tensor

    def clamped(self, value, limit):
        if value.dtype.kind == "c":
            return apply("complex", *(self.clamped(apply(part, value), limit) for part in ("real", "imag")))
        value = apply("minimum", value, Const(limit, value.dtype))
        return value if value.dtype.kind in "ub" else apply("maximum", value, Const(-limit, value.dtype))

    def tamed(self, tensor):
        """A tensor small enough that no one step can take it out of the exact range."""
        exact = {4: 2**24, 8: 2**53}[self.dtype.real.itemsize] if self.dtype.kind in "fc" else math.inf
        if self.bounds[tensor] * 64 * self.largest_volume <= exact or self.bounds[tensor] <= 8:
            return tensor
        indices, value = self.whole(tensor)
        return self.define(8, indices, self.clamped(value, 4))

    def stored_form(self, tensor):
        if not self.stored.is_half:
            return tensor
        indices, value = self.whole(tensor)
        return self.builder.define(indices, cast(value, self.stored))

    def contraction(self, source, tensors):
        indices, value = self.whole(source)
        factors, bound, summed = [value], self.bounds[source], []
        for _ in range(self.random.choice([1, 1, 1, 2])):
            shared, new = self.some(indices, 0.6), self.more_indices(indices, self.random.choice([0, 1, 1, 1, 2]))
            factor, factor_bound = self.operand(self.some(shared + new, 1), tensors)
            factors.insert(self.random.randint(0, len(factors)), factor)
            summed += [index for index in self.some(shared, 0.7) if index not in summed]
            indices, bound = indices + new, bound * factor_bound
        if self.chance(0.15):
            factors, bound = [*factors, self.scalar()], 2 * bound
        summed += [index for index in self.some(indices, 0.05) if index not in summed]
        return self.define(bound, self.some([i for i in indices if i not in summed], 1), product(factors), summed)

    def elementwise(self, source, tensors):
        indices, value = self.whole(source)
        other, bound = self.operand(self.some(indices, 0.8), tensors) if self.chance(0.8) else (self.scalar(), 2)
        operators = ["add", "multiply", "select"] + ["subtract"] * (self.dtype.kind != "b")
        operator = self.random.choice(operators + ["maximum", "minimum"] * (self.dtype.kind != "c"))
        if operator == "select":
            place = Position(sum(self.some(indices, 0.5), Affine()))
            by_place = apply("less", place, Const(self.random.randint(0, 4), DType.INT64))
            by_value = apply("equal" if self.dtype.kind == "c" else "less", value, other)
            body = apply("select", self.random.choice([by_place, by_value]), value, other)
        else:
            body = apply(operator, value, other)
        return self.define((self.bounds[source] + 1) * (bound + 1), self.some(indices, 1), body)

    def reduction(self, source, tensors):
        indices, value = self.whole(source)
        summed = self.some(indices, 0.5)
        free = [index for index in indices if index not in summed]
        is_ordered = self.dtype.kind != "c" and all(map(self.extent_of, summed))
        reducer = self.random.choice(["add", "multiply"] + ["maximum", "minimum"] * is_ordered)
        if reducer == "multiply" and self.dtype.kind in "fc":
            unit = Const(1j if self.dtype.kind == "c" else -1, self.dtype)
            value = apply("select", apply("equal", value, Const(1, self.dtype)), Const(1, self.dtype), unit)
        return self.define(max(2, self.bounds[source]), free, value, summed, reducer)

    def view(self, source, tensors):
        """Slices, reversals, single elements, diagonals, transposes and broadcasts."""
        free, subscripts = [], []
        for extent in self.builder.shape(source):
            if fitting := [index for index in free if self.extent_of(index) <= extent and self.chance(0.15)]:
                subscripts.append(fitting[0])
            elif extent and self.chance(0.15):
                subscripts.append(self.random.randrange(extent))
            else:
                cut = slice(self.random.choice([None, None, 1]), None, self.random.choice([1, 1, 1, 2, -1]))
                kept = range(extent)[cut] or range(extent)
                free.append(self.builder.index(len(kept)))
                subscripts.append(Affine.of(free[-1]) * kept.step + kept.start)
        free += self.more_indices(free, self.chance(0.2))
        return self.define(self.bounds[source], self.some(free, 1), self.element(source, subscripts))

    def window(self, source, tensors):
        """A strided convolution along one axis."""
        indices, _ = self.whole(source)
        axes = [axis for axis, index in enumerate(indices) if self.extent_of(index) > 1]
        if not axes:
            return self.elementwise(source, tensors)
        axis, stride = self.random.choice(axes), self.random.randint(1, 2)
        tap = self.builder.index(self.random.randint(2, min(3, self.extent_of(indices[axis]))))
        indices[axis] = self.builder.index((self.extent_of(indices[axis]) - self.extent_of(tap)) // stride + 1)
        subscripts = [*indices[:axis], Affine.of(indices[axis]) * stride + tap, *indices[axis + 1 :]]
        new = self.more_indices([*indices, tap], self.chance(0.5))
        weight, bound = self.operand([*new, tap], tensors)
        body = product([self.element(source, subscripts), weight])
        return self.define(self.bounds[source] * bound, indices + new, body, [tap])

    def gather(self, source, tensors):
        """A look-up or a shift along one axis, partly outside the tensor."""
        indices, _ = self.whole(source)
        if not indices:
            return self.elementwise(source, tensors)
        axis = self.random.randrange(len(indices))
        extent, others = self.extent_of(indices[axis]), indices[:axis] + indices[axis + 1 :]
        indices[axis] = (self.more_indices(others, 1) or [indices[axis]])[0]
        subscripts = [Position(Affine.of(index)) for index in indices]
        if self.chance(0.7):
            table = self.array([self.extent_of(indices[axis])], DType.INT32, low=-1, high=extent)
            subscripts[axis] = cast(read(table, indices[axis]), DType.INT64)
        else:
            subscripts[axis] = Position(Affine.of(indices[axis]) + -1)
        return self.define(self.bounds[source], indices, cast(Gather(source, tuple(subscripts)), self.dtype))

    def table(self, indices, values):
        """An element of a new index array with these values."""
        tensor = self.array(values.shape, self.random.choice([DType.INT32, DType.INT64]))
        self.arguments[-1] = self.layout(values.shape, tensor.dtype, 0.8)
        self.arguments[-1][...] = values
        return cast(read(tensor, *indices), DType.INT64)

    def scatter(self, source, tensors):
        """One key or two, some out of range. They may crowd into one row, and may vary along the kept indices."""
        indices, value = self.whole(source)
        summed = self.some(indices, 0.5) or indices[:1]
        kept = [index for index in indices if index not in summed]
        places = self.more_indices(kept, self.random.choice([1, 1, 1, 2]))
        if not places:
            return self.elementwise(source, tensors)
        keys = []
        for place in places:
            along = self.some(summed, 0.9) + self.some(kept, 0.1)
            values = self.values.integers(-1, self.extent_of(place) + 1, [*map(self.extent_of, along)])
            is_crowded = self.values.random(values.shape) < self.random.choice([0, 0, 0.7])
            keys.append(self.table(along, np.where(is_crowded, self.extent_of(place) // 2, values)))
        reducer = self.random.choice(["add"] * 3 + ["maximum", "minimum"] * (self.dtype.kind != "c"))
        body = Scatter(value, tuple(keys), tuple(Position(Affine.of(place)) for place in places))
        result = self.define(self.bounds[source], self.some(places + kept, 1), body, summed, reducer)
        if reducer == "add":
            return result
        indices, value = self.whole(result)  # a row without terms is infinite
        return self.define(4, indices, self.clamped(value, 4))

    def put(self, source, tensors):
        """Assigns or adds the source to distinct elements of another tensor, or moves elements within that."""
        indices, value = self.whole(source)
        summed, free, keys, places = [], [], [], []
        for index in indices:
            if self.chance(0.5) or (index is indices[-1] and not keys):
                count = self.extent_of(index)
                free.append(self.builder.index(count + self.random.randint(0, 3)))
                keys.append(self.table([index], self.values.permutation(self.extent_of(free[-1]) + 2)[:count] - 1))
                summed.append(index)
                places.append(Position(Affine.of(free[-1])))
            else:
                free.append(index)
        shape = tuple(map(self.extent_of, free))
        if not keys or math.prod(shape) > 2 * self.largest_volume:
            return self.elementwise(source, tensors)
        fitting = [each for each in tensors if self.builder.shape(each) == shape and each.dtype is self.dtype]
        old = self.random.choice(fitting) if fitting and self.chance(0.7) else self.array(shape, self.dtype)
        if self.chance(0.3):
            old = self.define(2 * self.bounds[old], free, apply("add", *[read(old, *free)] * 2))
        if self.chance(0.6):
            at = dict(zip(places, keys if self.chance(0.7) else [Position(Affine.of(index)) for index in summed]))
            positions = [Position(Affine.of(index)) for index in free]
            value = apply("add", value, Gather(old, tuple(at.get(each, each) for each in positions)))
        body = Put(value, tuple(keys), tuple(places), read(old, *free))
        tensor = self.builder.define(free, body, summed)
        self.bounds[tensor] = self.bounds[source] + self.bounds[old]
        return tensor
