"""The suite `functions`: what PyTorch's users write around their contractions.

Each maker takes a `scale`, by which it shortens its case, and makes its operands on PyTorch's default device.
Unshortened cases are for a GPU. Shortened ones take float32 in place of halves, which a CPU lacks.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention, silu

CPU_SCALE = 16


class FunctionCase(NamedTuple):
    function: Callable[..., Tensor]
    operands: Sequence[Tensor]
    specialist: Callable[..., Tensor] | None = None
    """The hand-tuned call that a user could pick instead. It does not count as a peer."""


def _halves(scale: int, *shapes: Sequence[int], dtype: Any = torch.bfloat16) -> list[Tensor]:
    return [torch.randn(shape, dtype=dtype if scale == 1 else torch.float32) for shape in shapes]


def _weights(scale: int, *shapes: Sequence[int], dtype: Any = torch.bfloat16) -> list[Tensor]:
    return [each * len(each) ** -0.5 for each in _halves(scale, *shapes, dtype=dtype)]


def _heads(scale: int, width: int) -> list[Tensor]:
    return _halves(scale, *[(2, 16, 4096, width) if scale == 1 else (1, 8, 2048, width)] * 3)


def _sparse(*shape: int) -> Tensor:
    """An eighth is not zero, as of Clebsch-Gordan coefficients."""
    return torch.randn(shape) * (torch.rand(shape) < 1 / 8)


def _scores(q: Tensor, k: Tensor) -> Tensor:
    return torch.einsum("bhmd,bhnd->bhmn", q, k) * q.shape[-1] ** -0.5


def _coupled(x: Tensor, y: Tensor, coupling: Tensor, w: Tensor) -> Tensor:
    return torch.einsum("zui,zj,ijk->zuk", x, y, coupling) * w[:, :, None]


doubles = partial(torch.randn, dtype=torch.float64)


def attention(scale: int) -> FunctionCase:
    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return torch.softmax(_scores(q, k), -1) @ v

    return FunctionCase(function, _heads(scale, 128), scaled_dot_product_attention)


def causal_attention(scale: int) -> FunctionCase:
    def function(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        place = torch.arange(q.shape[2], device=q.device)
        return torch.softmax(_scores(q, k).masked_fill(place > place[:, None], float("-inf")), -1) @ v

    return FunctionCase(function, _heads(scale, 64), partial(scaled_dot_product_attention, is_causal=True))


def biased_attention(scale: int) -> FunctionCase:
    """Many short sequences with one bias, as in the triangles of protein folding."""

    def function(q: Tensor, k: Tensor, v: Tensor, bias: Tensor) -> Tensor:
        return torch.softmax(_scores(q, k) + bias, -1) @ v

    operands = _halves(scale, *[(384 // scale, 4, 384, 32)] * 3, (1, 4, 384, 384))
    return FunctionCase(function, operands, scaled_dot_product_attention)


def gated_mlp(scale: int) -> FunctionCase:
    operands = _halves(scale, (16384 // scale, 1024)) + _weights(scale, (1024, 2816), (1024, 2816), (2816, 1024))
    return FunctionCase(lambda x, gate, up, down: (silu(x @ gate) * (x @ up)) @ down, operands)


def narrow_mlp(scale: int) -> FunctionCase:
    operands = _halves(scale, ((1 << 20) // scale, 64), dtype=torch.float16)
    operands += _weights(scale, (64, 128), (128, 128), (128, 16), dtype=torch.float16)
    return FunctionCase(lambda x, a, b, c: torch.relu(torch.relu(x @ a) @ b) @ c, operands)


def low_rank_update(scale: int) -> FunctionCase:
    operands = _halves(scale, (8192 // scale, 2048)) + _weights(scale, (2048, 2048), (2048, 16), (16, 2048))
    return FunctionCase(lambda x, w, a, b: x @ w + 0.5 * ((x @ a) @ b), operands)


def triangle_update(scale: int) -> FunctionCase:
    """The multiplicative update of the pairs of residues in protein folding."""

    def function(z: Tensor, left: Tensor, left_gate: Tensor, right: Tensor, right_gate: Tensor, out: Tensor) -> Tensor:
        a, b = torch.sigmoid(z @ left_gate) * (z @ left), torch.sigmoid(z @ right_gate) * (z @ right)
        return torch.einsum("ikc,jkc->ijc", a, b) @ out

    side = round(512 / scale**0.5)
    return FunctionCase(function, _halves(scale, (side, side, 128)) + _weights(scale, *[(128, 128)] * 5))


def log_partition(scale: int) -> FunctionCase:
    """The normaliser of a language model's logits."""
    x, w = _halves(scale, (8192 // scale, 768), (50257, 768))
    return FunctionCase(lambda x, w: torch.logsumexp((x @ w.T).float(), -1), [x * 0.05, w])


def gaussian_sum(scale: int) -> FunctionCase:
    def function(x: Tensor, y: Tensor, b: Tensor) -> Tensor:
        return torch.exp(-((x[:, None, :] - y[None, :, :]) ** 2).sum(-1)) @ b

    return FunctionCase(function, [torch.randn(12000 // scale, 3), torch.randn(12000, 3), torch.randn(12000, 4)])


def nearest_centre(scale: int) -> FunctionCase:
    """The coordinates are whole numbers, so that rounding breaks no tie."""

    def function(x: Tensor, centres: Tensor) -> Tensor:
        return ((centres * centres).sum(-1) - 2 * (x @ centres.T)).argmin(-1)

    return FunctionCase(function, [(8 * torch.randn(count, 64)).round() for count in (200_000 // scale, 1024)])


def sparse_coupling(scale: int) -> FunctionCase:
    count = 30000 // scale
    operands = [torch.randn(count, 128, 9), torch.randn(count, 16), _sparse(9, 16, 16), torch.randn(count, 128)]
    return FunctionCase(_coupled, operands)


def edge_messages(scale: int) -> FunctionCase:
    """The same coupling, of messages between the nodes of a graph."""

    def function(x: Tensor, y: Tensor, coupling: Tensor, w: Tensor, senders: Tensor, receivers: Tensor) -> Tensor:
        messages = _coupled(x[senders], y, coupling, w)
        return x.new_zeros(x.shape[0], *messages.shape[1:]).index_add(0, receivers, messages)

    nodes, edges = 5000 // scale, 200_000 // scale
    floats = torch.randn(nodes, 128, 9), torch.randn(edges, 16), _sparse(9, 16, 16), torch.randn(edges, 128)
    return FunctionCase(function, [*floats, *torch.randint(nodes, (2, edges))])


def gathered_density(scale: int) -> FunctionCase:
    """The density on a block of grid points, at which only some orbitals count."""

    def function(ao: Tensor, dm: Tensor, chosen: Tensor) -> Tensor:
        return torch.einsum("ig,ij,jg->g", ao, dm[chosen][:, chosen], ao)

    return FunctionCase(function, [doubles(497, 4096), doubles(1274, 1274), torch.randperm(1274)[:497].sort().values])


def packed_exchange(scale: int, n: int = 484) -> FunctionCase:
    """An exchange matrix from three-centre integrals that are stored as triangles."""

    def function(packed: Tensor, pairs: Tensor, orbitals: Tensor) -> Tensor:
        half = torch.einsum("Ppq,qo->Ppo", packed[:, pairs], orbitals)
        return torch.einsum("Ppo,Pqo->pq", half, half)

    pairs, (rows, columns) = torch.empty(n, n, dtype=torch.int64), torch.tril_indices(n, n)
    pairs[rows, columns] = pairs[columns, rows] = torch.arange(len(rows))
    return FunctionCase(function, [doubles(512 // scale, len(rows)), pairs, doubles(n, 46)])


def assembled_mass(scale: int, degree: int = 4, points: int = 6) -> FunctionCase:
    """The mass matrix of hexahedral finite elements, applied without being formed."""

    def function(u: Tensor, dofs: Tensor, b: Tensor, w: Tensor) -> Tensor:
        at_points = torch.einsum("ezyx,ix,jy,kz->ekji", u[dofs], b, b, b) * w
        local = torch.einsum("ekji,ix,jy,kz->ezyx", at_points, b, b, b)
        return torch.zeros_like(u).index_add(0, dofs.reshape(-1), local.reshape(-1))

    cells = round(36 / scale ** (1 / 3))
    side = cells * degree + 1
    numbers = torch.arange(side**3).view(side, side, side)
    for axis in range(3):
        numbers = numbers.unfold(axis, degree + 1, degree)
    u, b, w = doubles(side**3), doubles(points, degree + 1), doubles(cells**3, points, points, points)
    return FunctionCase(function, [u, numbers.flatten(0, 2), b, w])


def triples_energy(scale: int) -> FunctionCase:
    """A block of the (T) correction, whose amplitudes are read at permuted indices."""

    def function(t: Tensor, v: Tensor, gaps: Tensor) -> Tensor:
        w = torch.einsum("aif,bcfjk->abcijk", v, t)
        z = 4 * w + w.permute(0, 1, 2, 4, 5, 3) + w.permute(0, 1, 2, 5, 3, 4) - 2 * w.permute(0, 1, 2, 5, 4, 3)
        return (w * z / (1 + gaps * gaps)).sum()

    side = round(16 / scale**0.5)
    return FunctionCase(function, [doubles(side, side, 93, 21, 21), doubles(16, 21, 93), doubles(21, 21, 21)])


_MAKERS: list[Callable[[int], FunctionCase]] = [
    *(attention, causal_attention, biased_attention, gated_mlp, narrow_mlp, low_rank_update, triangle_update),
    *(log_partition, gaussian_sum, nearest_centre, sparse_coupling, edge_messages, gathered_density),
    *(packed_exchange, assembled_mass, triples_energy),
]
FUNCTIONS = {maker.__name__.replace("_", "-"): maker for maker in _MAKERS}
