"""The cases whose timings the cost model is fitted to: the suites of einsums, and PyTorch functions of halves."""

import random
from collections.abc import Callable
from functools import cache, partial
from math import prod
from string import ascii_letters
from typing import NamedTuple

import numpy as np

import fusec
from fusec.benchmarking import suites
from fusec.benchmarking.arrays import module_for, random_operands
from fusec.benchmarking.paths import shrunk
from fusec.benchmarking.workloads import Case, one_einsum

SUITES = (*suites.SUITES, "gates", "warpgroups")
# A CPU's cases are shorter than in the benchmark, so that many can be measured, but most still exceed its caches.
_CPU_LIMITS = {"most_flops": 3e9, "most_bytes": 200e6}


class CalibrationCase(NamedTuple):
    function: Callable
    extents: dict | list
    operands: Callable
    """Gives random operands on a device."""
    untouched_operands: Callable
    """Gives operands on the host that cost no memory."""


@cache
def cases_of(suite, seed, device="cuda"):
    if suite == "warpgroups":
        return _of_halves()
    cases = _gates(seed) if suite == "gates" else suites.SUITES[suite](seed)
    if device == "cpu":
        cases = [shrunk(case, **_CPU_LIMITS) for case in cases if case.dtype != "float16"]
    return {case.name: _of_einsums(case) for case in cases}


def _gates(seed, count=16):
    """Steps of tensor networks: a large tensor and a small one, whose many axes are short powers of two."""
    chooser = random.Random(seed)
    for number in range(count):
        points = largest = 0
        while not (2e7 < points < 1e9 and largest <= 1 << 22):
            letters, sizes = iter(ascii_letters), chooser.choice([[2], [4], [8], [2, 4, 8], [2, 4, 8, 16, 32]])
            rows, columns, summed = ([next(letters) for _ in range(chooser.randint(1, most))] for most in (14, 6, 6))
            extents = {label: chooser.choice(sizes) for label in rows + columns + summed}
            terms = [chooser.sample(each, len(each)) for each in (rows + summed, columns + summed, rows + columns)]
            points, largest = prod(extents.values()), max(prod(map(extents.get, term)) for term in terms)
        left, right, result = map("".join, terms)
        dtype = chooser.choice(["float32", "float64", "complex64", "complex128"])
        yield Case(
            f"gate-{number}", partial(one_einsum, f"{left},{right}->{result}"), dtype, f"{left},{right}", extents
        )


def untouched_operands(case):
    orders = zip(case.operands.split(","), (case.layouts or case.operands).split(","))
    return tuple(
        np.empty([case.extents[label] for label in layout], case.dtype).transpose([*map(layout.index, labels)])
        for labels, layout in orders
    )


def _of_einsums(case):
    chain = case.chain
    return CalibrationCase(
        lambda *arrays: chain(fusec.einsum, *arrays),
        case.extents,
        lambda device: random_operands(case, module_for(device)),
        partial(untouched_operands, case),
    )


def _of_halves():
    """Their extents differ from those of the suite `functions`."""
    import torch
    from torch.nn.functional import silu

    def biased(q, k, v, bias):
        return torch.softmax(q @ k.mT * 0.11 + bias, -1) @ v

    def plain(q, k, v):
        return torch.softmax(q @ k.mT * 0.11, -1) @ v

    def causal(q, k, v):
        place = torch.arange(q.shape[1], device=q.device)
        return torch.softmax((q @ k.mT * 0.11).masked_fill(place > place[:, None], -torch.inf), -1) @ v

    def case(function, *shapes):
        def operands(device):
            return [torch.randn(shape, device=device).bfloat16() * shape[-1] ** -0.25 for shape in shapes]

        untouched = partial(tuple, [torch.empty(shape, dtype=torch.bfloat16) for shape in shapes])
        return CalibrationCase(function, [*map(list, shapes)], operands, untouched)

    wide, narrow = (44, 3072, 128), (44, 3072, 64)
    return {
        "square": case(torch.matmul, (5120, 3072), (3072, 4608)),
        "shallow": case(lambda a, b: a @ b.T, (12288, 320), (6144, 320)),
        "shifted": case(lambda a, b: (a + 1) @ b, (5120, 2048), (2048, 3072)),
        "gates": case(lambda x, a, b: silu(x @ a) * (x @ b), (12288, 1536), (1536, 2048), (1536, 2048)),
        "layers": case(lambda x, a, b: torch.relu(x @ a) @ b, (700_000, 96), (96, 192), (192, 64)),
        "thin-layers": case(
            lambda x, a, b, c: ((x @ a).relu() @ b).relu() @ c, (900_000, 48), (48, 128), (128, 96), (96, 32)
        ),
        "logits": case(lambda x, w: torch.logsumexp((x @ w.T).float(), -1), (6144, 1024), (32003, 1024)),
        "wide-heads": case(plain, *[wide] * 3),
        "narrow-heads": case(plain, *[narrow] * 3),
        "wide-causal": case(causal, *[wide] * 3),
        "narrow-causal": case(causal, *[narrow] * 3),
        "biased": case(biased, *[(600, 512, 48)] * 3, (512, 512)),
        "thin-biased": case(biased, *[(1400, 320, 32)] * 3, (320, 320)),
        "wide-gradients": case(fusec.vjp(plain), *[wide] * 4),
        "narrow-gradients": case(fusec.vjp(plain), *[narrow] * 4),
        "causal-gradients": case(fusec.vjp(causal), *[narrow] * 4),
    }
