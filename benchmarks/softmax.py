"""Times functions whose sums share a pass, such as attention, beside eager PyTorch and `torch.compile`.

The specialist is `scaled_dot_product_attention`. Times are microseconds in a back-to-back loop, and each result is
checked against PyTorch's. A GPU takes bfloat16, and a CPU takes shorter cases in float32. The exit status is 1 if fusec
failed a case.
"""

import sys
from functools import partial

import torch
from torch.nn.functional import scaled_dot_product_attention, silu

from benchmarks.beside_pytorch import Case, main


def normal(scale, *shapes):
    return [torch.randn(shape, dtype=torch.bfloat16 if scale == 1 else torch.float32) for shape in shapes]


def heads(scale, width):
    return normal(scale, *[(2, 16, 4096, width) if scale == 1 else (1, 8, 2048, width)] * 3)


def scores(q, k):
    return torch.einsum("bhmd,bhnd->bhmn", q, k) * q.shape[-1] ** -0.5


def attention(scale):
    def function(q, k, v):
        return torch.softmax(scores(q, k), -1) @ v

    return Case(function, heads(scale, 128), specialist=scaled_dot_product_attention)


def causal_attention(scale):
    def function(q, k, v):
        place = torch.arange(q.shape[2], device=q.device)
        return torch.softmax(scores(q, k).masked_fill(place > place[:, None], float("-inf")), -1) @ v

    return Case(function, heads(scale, 64), specialist=partial(scaled_dot_product_attention, is_causal=True))


def biased_attention(scale):
    """Many short sequences with one bias, as in the triangles of protein folding."""

    def function(q, k, v, bias):
        return torch.softmax(scores(q, k) + bias, -1) @ v

    operands = normal(scale, *[(384 // scale, 4, 384, 32)] * 3, (1, 4, 384, 384))
    return Case(function, operands, specialist=scaled_dot_product_attention)


def log_partition(scale):
    """The normaliser of a language model's logits."""
    x, w = normal(scale, (8192 // scale, 768), (50257, 768))
    return Case(lambda x, w: torch.logsumexp((x @ w.T).float(), -1), [x * 0.05, w])


def nearest_centre(scale):
    """It gives the nearest centre itself. The coordinates are whole numbers, so that rounding breaks no tie."""

    def function(x, centres):
        return centres[:, 0][((centres * centres).sum(-1) - 2 * (x @ centres.T)).argmin(-1)]

    return Case(function, [(8 * torch.randn(count, 64)).round() for count in (200_000 // scale, 1024)])


def gated_mlp(scale):
    x, *weights = normal(scale, (16384 // scale, 1024), (1024, 2816), (1024, 2816), (2816, 1024))
    operands = [x, *(each * len(each) ** -0.5 for each in weights)]
    return Case(lambda x, gate, up, down: (silu(x @ gate) * (x @ up)) @ down, operands)


CASES = {
    each.__name__.replace("_", "-"): each
    for each in (attention, causal_attention, biased_attention, log_partition, nearest_centre, gated_mlp)
}

if __name__ == "__main__":
    sys.exit(main("softmax", __doc__, CASES, ("specialist", "fusec")))
