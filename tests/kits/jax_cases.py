"""Expressions in JAX, which between them have every primitive that is translated."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import ad_checkpoint, lax, nn
from jax.scipy import special


def each(names, *operands):
    return [getattr(lax, name)(*operands) for name in names.split()]


def ruled(function, tangent):
    """The function, with a rule that takes its result, its operands and their tangents."""
    custom = jax.custom_jvp(function)
    custom.defjvp(lambda operands, tangents: (result := custom(*operands), tangent(result, *operands, *tangents)))
    return custom


def pooled(x, function, start, **dilations):
    return lax.reduce_window(x, start, function, (2, 3), (1, 2), ((0, 1), (1, 1)), **dilations)


def convolved(x, features=1, batches=1):
    image, filters = x.reshape(2, -1, 2), jnp.tile(x[:2, :2, None], (1, 1, 2))[:, : 2 // features]
    numbers = "NWC", "WIO", "CNW"
    return lax.conv_general_dilated(image, filters, (2,), ((2, -1),), (2,), (3,), numbers, features, batches)


def windows_at(x, i, mode):
    numbers = lax.GatherDimensionNumbers(offset_dims=(0, 2), collapsed_slice_dims=(), start_index_map=(0,))
    return lax.gather(x, i[:, None], numbers, (2, 3), mode=mode)


def added_at(x, i, mode):
    numbers = lax.ScatterDimensionNumbers((0, 2), (), (0,))
    return lax.scatter_add(x, i[:, None], jnp.ones((2, len(i), 3)) * x[0, :3], numbers, mode=mode)


def at_subscripts(x, i, names, **options):
    return [getattr(x.at[i], name)(x[0] * jnp.arange(len(i))[:, None], **options) for name in names.split()]


def larger(first, second):
    is_first = (first[0] > second[0]) | ((first[0] == second[0]) & (first[1] < second[1]))
    return jnp.where(is_first, first[0], second[0]), jnp.where(is_first, first[1], second[1])


REAL = "sqrt rsqrt exp exp2 expm1 log log1p sin cos tan sinh cosh tanh logistic asin acos atan asinh acosh atanh square"
COMPARISONS = "eq ne lt le gt ge"

# Each takes two arrays that pair every special value with every other. The results must be the same bit for bit.
OF_FLOATS = {
    "arithmetic": lambda x, y: [*each("add sub mul div rem", x, y), *each("neg abs sign floor ceil is_finite", x)],
    "comparisons": lambda x, y: [
        *each(COMPARISONS, x, y),
        *[p.bind(x, y) for p in (lax.eq_to_p, lax.lt_to_p, lax.le_to_p)],
    ],
    "roundings": lambda x, y: [lax.round(x), jnp.rint(x), lax.reduce_precision(x, 4, 2), lax.reduce_precision(x, 8, 1)],
    "conversions": lambda x, y: [x.astype(dtype) for dtype in (bool, "i1", "u1", "i4", "u4", int, "f2", "bfloat16")],
    "bits": lambda x, y: [lax.bitcast_convert_type(jnp.nan_to_num(x), "u1"), lax.nextafter(jnp.where(x, x, 1), y)],
    "places": lambda x, y: [x.argmax(0), x.argmin(0), (x * y).argmax(1), y[:, :-3].argmin(1), (x > y).any(1), x.all(1)],
}
# The same, but to within a few units in the last place, and with zeros of either sign.
ROUNDED = {
    "functions": lambda x, y: each(f"{REAL} cbrt erf erfc erf_inv bessel_i0e bessel_i1e lgamma digamma", x),
    "pairs": lambda x, y: [*each("max min atan2 pow", x, y), lax.clamp(y, x, y + 1), x**0.5, x**-0.5, x**2.0],
    "powers": lambda x, y: [*[x**n for n in (0, 1, 2, 5, -1, -2)], jnp.log2(x), lax.pow(x, jnp.int32(3))],
    "extremes": lambda x, y: [x.max(1), y.min(1), lax.cummax(y, 1), lax.cummin(y, 1, reverse=True), nn.logsumexp(x, 1)],
}
OF_INTEGERS = {
    "arithmetic": lambda x, y: [*each("add sub mul div rem max min mulhi", x, y), -x, jnp.sign(x), x // y, x % y, x**3],
    "shifts": lambda x, y: each("shift_left shift_right_arithmetic shift_right_logical", x, y),
    "bits": lambda x, y: [x & y, x | y, x ^ y, ~x, *each("population_count clz", x), x.astype("i2"), x.astype("f4")],
    "reductions": lambda x, y: [
        *each("reduce_and reduce_or reduce_xor", x + y, (1,)),
        lax.reduce_xor(x > y, (0,)),
        x @ y,
    ],
    "positions": lambda x, y: [
        *[(i := lax.iota(x.dtype, len(x))) * 100 < x, abs(i[:, None] - i) <= 2, -i < y, i + jnp.iinfo(x.dtype).max > i],
        *[jnp.eye(3, k=1), jnp.tril(x, -1), lax.select_n(i.astype("i4") % 3, *x[:3])],
    ],
}

# Each takes a matrix of small whole numbers with ties and zeros, and a vector of subscripts, of which some stray.
DIFFERENTIATED = {
    "kinks": lambda x, i: [
        abs(x) * x,
        jnp.maximum(x, 1) * x,
        jnp.minimum(x, x[0]),
        lax.clamp(x[:, ::-1], x, x[::-1]) * x,
    ],
    "steps": lambda x, i: [x * jnp.sign(x), x * jnp.floor(x), x * lax.stop_gradient(x), x % 2.5 * x, x.astype(int)],
    "powers": lambda x, i: [(abs(x) + 1) ** x, x**3, (x + 0.5) ** -2, lax.pow(x, jnp.int32(3)), jnp.arcsin(x / 4)],
    "activations": lambda x, i: [
        nn.relu(x) * x,
        nn.relu6(3 * x),
        nn.softplus(x),
        nn.silu(x),
        nn.leaky_relu(x),
        nn.elu(x),
    ],
    "rules of JAX's": lambda x, i: [special.xlogy(x, x * x + 1), jnp.logaddexp(x, x[0]), jnp.sqrt(nn.relu(x - 0.5))],
    "rules of a user's": lambda x, i: [
        ruled(lambda a: jnp.round(a), lambda y, x, t: t)(x * 0.7) ** 2,
        ruled(lambda a, b: a * b, lambda y, a, b, s, t: s * y + t / (b * b + 1))(x, x[0]),
    ],
    "a rule with sums": lambda x, i: ruled(lambda a: a @ a.T, lambda y, a, t: t @ a.T + y * t.sum(1))(x) ** 2,
    "a softmax": lambda x, i: [nn.softmax(x @ x.T / 8) @ x, nn.logsumexp(x, 0), nn.log_softmax(x)],
    "reductions": lambda x, i: [x.max(1) ** 2, x.min(), x.prod(0), x.var(1), x[:0].sum(0), x[:, None].sum(1)],
    "scans": lambda x, i: [x.cumsum(1) ** 2, x.cumprod(0), lax.cummax(x, 1) * x, lax.cumlogsumexp(x, 1, reverse=True)],
    "a reduction by a function": lambda x, i: [
        lax.reduce(x, 0.0, lambda a, b: a + b + a * b, (0, 1)),
        lax.reduce((lax.stop_gradient(x), lax.broadcasted_iota(int, x.shape, 1)), (-np.inf, 0), larger, (1,)),
    ],
    "products": lambda x, i: [
        lax.dot_general(x.reshape(2, 2, 5), x.reshape(5, 2, 1, 2), (((2,), (0,)), ((1,), (3,)))),
        jnp.outer(x[0], i) * jnp.diagonal(x)[0],
    ],
    "views": lambda x, i: [
        x[::-2, 1:].T ** 2,
        lax.reshape(x, (10, 2), (1, 0)),
        *jnp.split(x, [1]),
        *jnp.unstack(x),
        x,
        x,
        1.5,
    ],
    "copies": lambda x, i: [
        lax.pad(x, x[0, 1], ((1, -2, 1), (-1, 2, 0))) ** 2,
        *[jnp.concatenate([x, x[:0], x * x]), jnp.stack([x, -x], 1), jnp.tile(x, (2, 1)), jnp.copy(x), jnp.roll(x, 2)],
    ],
    "gathers": lambda x, i: [
        *[x.at[i].get(mode="clip") ** 2, x.at[i, i[:, None]].get(mode="fill", fill_value=7) ** 2, x[i % 4, 1:3] ** 2],
        *[windows_at(x, i, "clip") ** 2, windows_at(x, i, "fill"), jnp.take_along_axis(x, i[:4, None] % 5, 1) ** 2],
    ],
    "sums at subscripts": lambda x, i: [
        *[y**2 for y in (*at_subscripts(x, i, "add subtract"), added_at(x, i, "clip"), added_at(x, i, "drop"))],
        x.at[i[:3]].multiply(x[:3], unique_indices=True),
    ],
    "stores at subscripts": lambda x, i: [
        y**2 for y in (*at_subscripts(x, i, "set"), *at_subscripts(x, i % 4, "max min"))
    ],
    "known slices": lambda x, i: [x.at[1:3, 2].set(x[0, :2]) ** 2, x.at[:, 1:].multiply(x[:, :4]), x.at[:].add(1.0)],
    "moving slices": lambda x, i: [
        *[lax.dynamic_slice(x, (i[k], i[k + 1]), (2, 3)) ** 2 for k in (0, 2)],
        *[lax.dynamic_update_slice(x, x[:2, :3] ** 2, starts) ** 2 for starts in ((i[2], i[1]), (1, 9))],
    ],
    "convolutions": lambda x, i: [convolved(x), convolved(x, features=2), convolved(x, batches=2)],
    "pooling": lambda x, i: [
        pooled(x, lax.max, -np.inf) ** 2,
        pooled(x, lax.min, np.inf),
        pooled(x, lax.add, 0.0) ** 2,
    ],
    "branches": lambda x, i: [
        lax.cond(i[0] > 9, lambda v: jnp.log(v * v), jnp.sin, x),
        lax.switch(i[3], [jnp.sqrt, jnp.cos, jnp.square], x),
    ],
    "loops": lambda x, i: [
        lax.scan(lambda total, row: (total * row + x[0], total), x[1], x, reverse=True),
        lax.fori_loop(0, 2, lambda k, v: v * x[k], x),
    ],
    "calls": lambda x, i: jax.checkpoint(lambda v: ad_checkpoint.checkpoint_name(jax.jit(jnp.sin)(v), "y") * v)(x),
    "transforms": lambda x, i: [
        jax.grad(lambda v: (pooled(v, lax.max, -np.inf) ** 3).sum() + (v[i % 4] ** 3).sum())(x),
        jax.vmap(lambda row, at: row.at[at].add(row[at % 5] ** 2))(x, i[:4]),
    ],
}
# These take the same, but JAX has no gradients for them.
UNDIFFERENTIATED = {
    "stray subscripts": lambda x, i: [x[i], x[i.astype("u4")], *at_subscripts(x, i, "max multiply", mode="clip")],
    "dilated pooling": lambda x, i: [
        pooled(x, lax.mul, 1.0, base_dilation=(2, 1), window_dilation=(1, 2)),
        jax.jvp(lambda v: pooled(v, lax.max, -np.inf), [x], [x[::-1]]),
    ],
    "placements": lambda x, i: [jax.device_put(x), lax.optimization_barrier((x, i)), lax.empty((2,), "f4").shape[0]],
    "platforms": lambda x, i: lax.platform_dependent(x, tpu=jnp.negative, default=jnp.abs),
    "complex extremes": lambda x, i: [lax.max(z := x + 1j * x[::-1], z[::-1]), z.min(1), lax.cummax(z, 1)],
    "a search": lambda x, i: [jnp.searchsorted(jnp.arange(5.0), x), jnp.bincount(i, length=4), jnp.nonzero(x, size=5)],
    "narrow operands": lambda x, i: [
        jnp.matmul(y := (x / 7).astype("bfloat16"), y.T, preferred_element_type="f4").astype("bfloat16"),
        jnp.matmul(n := (x * 40).astype("i1"), n.T, preferred_element_type="i4"),
    ],
}
OF_COMPLEX = {
    "functions": lambda z: [*each(REAL.replace("acosh", ""), z), lax.acosh(z + 1)],
    "parts": lambda z: [abs(z), z.conj() * z, lax.complex(z.imag, z.real) ** 2, z**z, z @ z.T],
}
