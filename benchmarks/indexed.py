"""Times functions that gather, contract and scatter, beside eager PyTorch and `torch.compile`.

fusec runs each as it is written, and again *prepared*: with its index arrays from `fusec.index`, and its sparse tables
from `fusec.constant`. Times are microseconds in a back-to-back loop, and each result is checked against PyTorch's.
On a CPU the cases are shortened. The exit status is 1 if fusec failed a case.
"""

import sys
from functools import partial

import torch

from benchmarks.beside_pytorch import OURS, Case, from_suite, main


def coupled_channels(scale):
    """Each channel has both its factors, so only the table's zeros can save arithmetic."""
    coupling = torch.randn(16, 16, 16) * (torch.rand(16, 16, 16) < 1 / 8)
    operands = [*torch.randn(2, 16_000 // scale, 128, 16), coupling]
    return Case(partial(torch.einsum, "zui,zuj,ijk->zuk"), operands, constants=(2,))


def weighted_rows(scale, edges=160_000):
    """A gather, with its gradients."""
    nodes = edges // 32
    operands = [torch.randn(nodes, 64), torch.randint(nodes, (edges,)), torch.randn(edges, 64)]
    return Case(lambda x, senders, w: x[senders] * w, operands, differentiated=(0, 2))


def equivariant_layer(scale, channels=32, degrees=range(4)):
    """e3nn's tensor product of features and spherical harmonics, between a gather and a scatter, with its gradients."""
    from e3nn import o3

    paths = [(a, b, c) for a in degrees for b in degrees for c in degrees if abs(a - b) <= c <= a + b]
    paths = [path for path in paths if sum(path) % 2 == 0]
    features = o3.Irreps([(channels, (degree, (-1) ** degree)) for degree in degrees])
    results = o3.Irreps([(channels, (c, (-1) ** c)) for _, _, c in paths])
    instructions = [(a, b, number, "uvu", True) for number, (a, b, _) in enumerate(paths)]
    harmonics = o3.Irreps.spherical_harmonics(degrees[-1])
    product = o3.TensorProduct(features, harmonics, results, instructions, shared_weights=False)
    tables = [o3.wigner_3j(*path) * each.path_weight for path, each in zip(paths, product.instructions)]
    width = results.dim  # torch.compile cannot read it from Irreps

    def peer(x, y, w, senders, receivers, *_):
        return x.new_zeros(len(x), width).index_add(0, receivers, product(x[senders], y, w))

    def function(x, y, w, senders, receivers, *tables):
        sent, parts = x[senders], []
        for (a, b, _), table, weights in zip(paths, tables, w.split(channels, 1)):
            own = sent[:, channels * a**2 : channels * (a + 1) ** 2].unflatten(1, (channels, -1))
            messages = torch.einsum("zui,zj,ijk,zu->zuk", own, y[:, b**2 : (b + 1) ** 2], table, weights).flatten(1)
            parts.append(x.new_zeros(len(x), messages.shape[1]).index_add(0, receivers, messages))
        return torch.cat(parts, 1)

    nodes, edges = 2500 // scale, 100_000 // scale
    floats = (
        torch.randn(nodes, features.dim),
        torch.randn(edges, harmonics.dim),
        torch.randn(edges, product.weight_numel),
    )
    operands = [*floats, *torch.randint(nodes, (2, edges)), *tables]
    return Case(function, operands, tuple(range(5, len(operands))), (0, 1, 2), peer)


CASES = {
    "edge-messages": from_suite("edge-messages", constants=(2,)),
    "coupled-channels": coupled_channels,
    **{name: from_suite(name) for name in ("assembled-mass", "packed-exchange", "gathered-density")},
    "weighted-rows": weighted_rows,
    "weighted-rows-10x": partial(weighted_rows, edges=1_600_000),
    "equivariant-layer": equivariant_layer,
}


if __name__ == "__main__":
    sys.exit(main("indexed", __doc__, CASES, OURS))
