"""Programs of the language, each with its arguments and what NumPy makes of them."""

from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view as windows

from fusec.frontend.language import parse
from fusec.frontend.source import ArrayType
from fusec.ir.dtypes import BY_NAME
from fusec.ir.graph.verifier import verify
from tests.kits.interpreted import evaluate_checked


def described(value):
    return ArrayType(BY_NAME[value.dtype.name], value.shape) if isinstance(value, np.ndarray) else value


def trace(text, *args, out=(), **kwargs):
    (source,) = parse(text).values()
    arguments = source.arguments(args, kwargs)
    traced = source.trace([*map(described, arguments)], [*map(described, out)] or None)
    verify(traced.graph)
    return traced, [[*arguments, *out][place] for place in traced.feeds]


def run(text, *args, **kwargs):
    """The meaning of a program, by the evaluator of Graphs."""
    traced, inputs = trace(text, *args, **kwargs)
    results = evaluate_checked(traced, inputs)
    return traced.structure.around(results)


def assert_same(got, expected):
    if isinstance(expected, tuple):
        assert isinstance(got, tuple)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    if expected.dtype.kind in "biu":
        np.testing.assert_array_equal(got, expected)
    else:
        tolerance = {2: 2e-3, 4: 2e-5, 8: 1e-12}[expected.real.dtype.itemsize]
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


class Program(NamedTuple):
    text: str
    arguments: tuple[Any, ...]
    reference: Any


_random = np.random.default_rng(7)


def f32(*shape):
    return f64(*shape).astype(np.float32)


def f64(*shape):
    return np.asarray(_random.standard_normal(shape))


def c128(*shape):
    return f64(*shape) + 1j * f64(*shape)


def ints(high, *shape, dtype=np.int32):
    return _random.integers(0, high, shape).astype(dtype)


def _relu(x):
    return np.maximum(x, 0)


def _reduced_at(ufunc, start, key, values):
    ufunc.at(start, key, values)
    return start


def _softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def _normalised(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


def _convolve(image, weights, rows=1, columns=1):
    patches = windows(image, weights.shape[2:], (2, 3))[:, :, ::rows, ::columns]
    return np.einsum("nchwij,ocij->nohw", patches, weights)


def _perceptron(x, w1, b1, w2, b2, w3, b3):
    h = _relu(_relu(x @ w1.T + b1) @ w2.T + b2)
    return h, h @ w3.T + b3


def _gated(x, filters, gates, mix, dilation):
    past = np.pad(x, ((0, 0), (0, 0), (dilation, 0)))[:, :, : x.shape[2]]
    taps = np.stack([past, x], -1)
    f, g = (np.einsum("bctk,ock->bot", taps, w) for w in (filters, gates))
    return x + np.einsum("bot,co->bct", np.tanh(f) / (1 + np.exp(-g)), mix)


PROGRAMS = {
    "density": Program(
        "rho(g) +=! ao(i,g) * dm(i,j) * ao(j,g)",
        (f64(9, 21), f64(9, 9)),
        lambda ao, dm: np.einsum("ig,ij,jg->g", ao, dm, ao),
    ),
    "exchange": Program(
        "c(i,j,o) +=! a(i,j,k) * b(k,o); d(j,l) +=! c(i,j,o) * c(i,l,o)",
        (f64(5, 6, 7), f64(7, 3)),
        lambda a, b: np.einsum("ijo,ilo->jl", a @ b, a @ b),
    ),
    "tensordot": Program(
        """def tensordot(float(N,C1,C2,H,W) I0, float(N,C2,C3,H,W) I1) -> (O) {
            O(n, c1, c3, h, w) +=! I0(n, c1, r_c2, h, w) * I1(n, r_c2, c3, h, w)
        }""",
        (f32(2, 3, 4, 5, 3), f32(2, 4, 2, 5, 3)),
        lambda a, b: np.einsum("nikhw,nkjhw->nijhw", a, b),
    ),
    "batched transposed product": Program(
        "def f(float(B,N,M) X, float(B,K,M) Y) -> Z { Z(b,n,k) +=! X(b,n,m) * Y(b,k,m) }",
        (f32(3, 5, 7), f32(3, 4, 7)),
        lambda x, y: x @ y.swapaxes(1, 2),
    ),
    "scaled product": Program(
        """def gemm(float a, float b, float(N,M) A, float(M,K) B, float(N,K) C) -> (D) {
            D(i,j) = b * C(i,j)
            D(i,j) += a * A(i,k) * B(k,j)
        }""",
        (0.5, np.array(-2, np.float32), f32(5, 6), f32(6, 7), f32(5, 7)),
        lambda a, b, x, y, c: a * x @ y + b * c,
    ),
    "strided convolution": Program(
        """def conv(float(N,C,H,W) I, float(M,C,KH,KW) F, float(M) B, int sh, int sw) -> (O) {
            O(n,m,h,w) +=! I(n, c, sh * h + kh, sw * w + kw) * F(m,c,kh,kw)
            O(n,m,h,w) = O(n,m,h,w) + B(m)
        }""",
        (f32(2, 3, 9, 11), f32(4, 3, 3, 2), f32(4), 2, 3),
        lambda x, f, b, sh, sw: _convolve(x, f, sh, sw) + b[:, None, None],
    ),
    "grouped convolution": Program(
        "O(n,g,f,h,w) +=! I(n,g,c,h+kh,w+kw) * W(g,f,c,kh,kw)",
        (f64(2, 2, 3, 6, 7), f64(2, 4, 3, 3, 3)),
        lambda x, w: np.stack([_convolve(x[:, g], w[g]) for g in range(2)], 1),
    ),
    "padded convolution": Program(
        """def same(double(N) X, double(K) F) -> (Y) {
            Y(i) +=! (p >= 0 && p < N ? X(p) : 0) * F(k) where i in 0:N, k in 0:K, p = i + k - K / 2
        }""",
        (f64(19), f64(5)),
        lambda x, f: np.correlate(x, f, "same"),
    ),
    "pooling": Program(
        """def pool(float(B,H,W) X) -> (Largest, Mean) {
            Largest(b,i,j) max=! X(b, 2*i + u, 2*j + v) where u in 0:2, v in 0:2
            Mean(b,i,j) +=! X(b, 2*i + u, 2*j + v) / 4 where u in 0:2, v in 0:2
        }""",
        (f32(3, 7, 8),),
        lambda x: tuple(f(x[:, :6].reshape(3, 3, 2, 4, 2), (2, 4)) for f in (np.max, np.mean)),
    ),
    "embedding": Program(
        "def bag(float(E,D) Table, int64(B,L) Id) -> (O) { O(b,d) +=! Table(Id(b,l), d) }",
        (f32(11, 5), ints(11, 4, 3, dtype=np.int64)),
        lambda table, ids: table[ids].sum(1),
    ),
    "messages": Program(
        """def send(float(N,U) X, int(E) From, int(E) To, float(E) W) -> (float(N,U) Y) {
            Y(To(e), u) +=! X(From(e), u) * W(e)
        }""",
        (f32(5, 3), ints(5, 12), ints(4, 12), f32(12)),
        lambda x, senders, receivers, w: _reduced_at(np.add, np.zeros_like(x), receivers, x[senders] * w[:, None]),
    ),
    "segment maxima": Program(
        "Y(b, n) = X(b, n) where n in 0:3; Y(b, Id(b, e) % 3) max= X(b, e) + F(k)",
        (f64(2, 9), ints(7, 2, 9), f64(4)),
        lambda x, ids, f: _reduced_at(np.maximum, x[:, :3].copy(), ([[0], [1]], ids % 3), x + f.max()),
    ),
    "joint histogram": Program(
        "def count(int(E) A, int(E) B) -> (int(3,4) H) { H(A(e), B(e) > 1 ? B(e) - 2 : 3) -=! 1 }",
        (ints(3, 20), ints(5, 20)),
        lambda a, b: _reduced_at(np.subtract, np.zeros((3, 4), np.int32), (a, np.where(b > 1, b - 2, 3)), 1),
    ),
    "perceptron": Program(
        """def mlp(float(B,M) X, float(N,M) W1, float(N) B1, float(O,N) W2, float(O) B2, float(P,O) W3, float(P) B3)
            -> (H2, Y) {
            H1(b,n) +=! X(b,m) * W1(n,m)
            H1(b,n) = fmax(H1(b,n) + B1(n), 0)
            H2(b,o) = B2(o) where b in 0:B
            H2(b,o) += H1(b,n) * W2(o,n)
            H2(b,o) = relu(H2(b,o))
            Y(b,p) +=! H2(b,o) * W3(p,o)
            Y(b,p) += B3(p)
        }""",
        (f32(5, 6), f32(7, 6), f32(7), f32(4, 7), f32(4), f32(3, 4), f32(3)),
        _perceptron,
    ),
    "kronecker factors": Program(
        """U(m,a,b,k) +=! X(m,a,b,c) * W2(k,c)
           V(m,a,j,k) +=! U(m,a,b,k) * W1(j,b)
           Y(m,i,j,k) +=! V(m,a,j,k) * W0(i,a)""",
        (f64(3, 2, 3, 4), f64(3, 4), f64(2, 3), f64(4, 2)),
        lambda x, w2, w1, w0: (x.reshape(3, -1) @ np.kron(w0, np.kron(w1, w2)).T).reshape(3, 4, 2, 3),
    ),
    "kronecker product": Program(
        """def kron(double(M,N) A, double(P,Q) B) -> (C) {
            C(i,j) = A(i / P, j / Q) * B(i % P, j % Q) where i in 0:M*P, j in 0:N*Q
        }""",
        (f64(2, 3), f64(4, 5)),
        np.kron,
    ),
    "moments": Program(
        """def moments(float(N,K) I) -> (mean, var) {
            mean(n) +=! I(n,k) / K
            var(n) +=! d * d where d = I(n,k) - mean(n)
            var(n) = var(n) / K
        }""",
        (f32(5, 33),),
        lambda x: (x.mean(1), x.var(1)),
    ),
    "group norm": Program(
        """def norm(float(N,G,D,H,W) I, float(G,D) gamma, float(G,D) beta) -> (O) {
            mean(n,g) +=! I(n,g,d,h,w) / (D * H * W)
            var(n,g) +=! pow(I(n,g,d,h,w) - mean(n,g), 2) / (D * H * W)
            O(n,g,d,h,w) = gamma(g,d) * (I(n,g,d,h,w) - mean(n,g)) * rsqrt(var(n,g) + 1e-5) + beta(g,d)
        }""",
        (f32(2, 3, 4, 3, 5), f32(3, 4), f32(3, 4)),
        lambda x, gamma, beta: gamma[..., None, None] * _normalised(x, (2, 3, 4)) + beta[..., None, None],
    ),
    "layer norm": Program(
        """mean(...) +=! X(..., c) / gain.0
           centred(..., c) = X(..., c) - mean(...)
           var(...) +=! centred(..., c) * centred(..., c)
           Y(..., c) = centred(..., c) / sqrt(var(...) / gain.0 + eps) * gain(c)""",
        (f64(2, 3, 17), f64(17), 1e-5),
        lambda x, gain, _: _normalised(x, -1) * gain,
    ),
    "softmax": Program(
        """def softmax(float(N,D) I) -> (O) {
            top(n) max=! I(n,d)
            E(n,d) = exp(I(n,d) - top(n))
            total(n) +=! E(n,d)
            O(n,d) = E(n,d) / total(n)
        }""",
        (f32(6, 19) * 50,),
        _softmax,
    ),
    "attention": Program(
        """S(h,i,j) +=! Q(h,i,d) * K(h,j,d) * rsqrt(Q.2)
           S(h,i,j) = j <= i ? S(h,i,j) : -inf
           top(h,i) max=! S(h,i,j); P(h,i,j) = exp(S(h,i,j) - top(h,i)); total(h,i) +=! P(h,i,j)
           O(h,i,e) +=! P(h,i,j) / total(h,i) * V(h,j,e)""",
        (f64(2, 7, 4), f64(2, 7, 4), f64(2, 7, 3)),
        lambda q, k, v: _softmax(np.where(np.tri(7, dtype=bool), q @ k.swapaxes(1, 2) / 2, -np.inf)) @ v,
    ),
    "gated dilated convolution": Program(
        """def layer(float(B,C,T) X, float(O,C,2) Wf, float(O,C,2) Wg, float(C,O) Mix, int64 dilation) -> (Y) {
            Past(b,c,t) = t >= dilation ? X(b, c, t - dilation) : 0 where t in 0:T
            F(b,o,t) +=! Past(b,c,t) * Wf(o,c,0) + X(b,c,t) * Wf(o,c,1)
            G(b,o,t) +=! Past(b,c,t) * Wg(o,c,0) + X(b,c,t) * Wg(o,c,1)
            Y(b,c,t) +=! tanh(F(b,o,t)) * sigmoid(G(b,o,t)) * Mix(c,o)
            Y(b,c,t) += X(b,c,t)
        }""",
        (f32(2, 3, 13), f32(4, 3, 2), f32(4, 3, 2), f32(3, 4), 4),
        _gated,
    ),
    "nearest centre": Program(
        """def nearest(float(N,D) X, float(K,D) C) -> (Best, Label) {
            Far(n,k) +=! gap * gap where gap = X(n,d) - C(k,d)
            Best(n) min=! Far(n,k)
            Label(n) min=! Far(n,k) == Best(n) ? k : K
        }""",
        (f32(9, 3), f32(5, 3)),
        lambda x, c: ((far := ((x[:, None] - c) ** 2).sum(2)).min(1), far.argmin(1).astype(np.int32)),
    ),
    "histogram": Program(
        "Count(v) +=! int32(X(i) == v) where v in 0:bins",
        (ints(6, 50, dtype=np.uint8), 8),
        lambda x, bins: np.bincount(x, minlength=bins).astype(np.int32),
    ),
    "shortest paths": Program(
        "D(i,j) min=! W(i,k) + W(k,j); D(i,j) min= D(i,k) + D(k,j)",
        (ints(50, 7, 7),),
        lambda w: np.minimum(d := (w[:, :, None] + w).min(1), (d[:, :, None] + d).min(1)),
    ),
    "stencil": Program(
        "L(i,j) = U(i,j+1) + U(i+2,j+1) + U(i+1,j) + U(i+1,j+2) - 4 * U(i+1,j+1)",
        (f64(7, 9),),
        lambda u: u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1],
    ),
    "trace, diagonal, reversal and product": Program(
        "t +=! A(i,i); d(i) = A(i, A.0 - 1 - i); p(j) *=! A(i,j)",
        (f64(6, 6),),
        lambda a: (np.trace(a), np.diag(a[:, ::-1]), a.prod(0)),
    ),
    "expectation value": Program(
        "e +=! conj(psi(i)) * H(i,j) * psi(j); re = real(e); im = imag(e); phase(i) = exp(z * psi(i)) / abs(psi(i))",
        (c128(6), c128(6, 6), 0.5j),
        lambda psi, h, z: ((e := psi.conj() @ h @ psi).real, e.imag, np.exp(z * psi) / abs(psi)),
    ),
    "half product": Program(
        "def f(half(M,K) A, half(K,N) B) -> (C, float D) { C(i,j) +=! A(i,k) * B(k,j); D(i,j) +=! A(i,k) * B(k,j) }",
        (f32(5, 40).astype(np.float16), f32(40, 6).astype(np.float16)),
        lambda a, b: ((d := a.astype(np.float32) @ b.astype(np.float32)).astype(np.float16), d),
    ),
}
