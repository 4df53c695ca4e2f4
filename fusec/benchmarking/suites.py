"""The suites of cases. Two are drawn from a seed: the workloads at other extents and layouts, chains, and pairs."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from string import ascii_lowercase

from fusec.benchmarking.paths import survey
from fusec.benchmarking.workloads import CASES, ODD_AND_EVEN, STREAMS, Array, Case, Chain, Einsum, one_einsum

# Below this floor, a call's time is mostly the host's.
_LEAST_FLOOR_US = 30
_MOST_BYTES = 2.5e9
_DTYPES = {"float64": 6, "float32": 2, "complex128": 1, "float16": 1}


def variants(seed: int) -> Iterator[Case]:
    """Each chain of the workloads three times: at other extents, at odd ones, and with its operands' axes permuted."""
    chooser, by_chain = random.Random(seed), dict[Chain, list[Case]]()
    for case in CASES:
        by_chain.setdefault(case.chain, []).append(case)
    for chain, cases in by_chain.items():
        for kind in ("other", "odd", "permuted"):
            case = _resized(chooser.choice(cases), kind == "odd", chooser)
            layouts = [_shuffled(operand, chooser) for operand in case.operands.split(",")]
            name = f"{chain.__name__.replace('_', '-')}-{kind}"
            yield replace(case, name=name, layouts=",".join(layouts) if kind == "permuted" else "")


def chains(seed: int, count: int = 10) -> Iterator[Case]:
    """Products of three to five operands. In some, the first two operands' product is squared on the way."""
    chooser = random.Random(seed)
    for number in range(count):
        dtype = chooser.choice(["float64", "float64", "float64", "float32", "complex128"])
        yield _drawn(f"chain-{number}", dtype, _chain, chooser)


def pairs(seed: int, count: int = 40) -> Iterator[Case]:
    """Contractions whose operands and result have ranks from 2 to 6, with their axes in any order."""
    chooser = random.Random(seed)
    for number in range(count):
        (dtype,) = chooser.choices(list(_DTYPES), list(_DTYPES.values()))
        yield _drawn(f"pair-{number}", dtype, _pair, chooser)


def squared_on_the_way(first: str, second: str, einsum: Einsum, a: Array, b: Array, *others: Array) -> Array:
    product = einsum(first, a, b)
    return einsum(second, product * product, *others)


def _shuffled(labels: Sequence[str], chooser: random.Random) -> str:
    return "".join(chooser.sample(list(labels), len(labels)))


def _resized(case: Case, is_odd: bool, chooser: random.Random) -> Case:
    """The case at other extents. Equal extents stay equal, and those that no einsum names stay as they are."""
    named = set("".join(survey(case).paths))
    sizes = {n: max(2, round(n * chooser.uniform(0.65, 1.45))) for n in sorted(set(case.extents.values()))}
    while True:
        rounded = {old: n | 1 if is_odd else n if n < 24 else n // 4 * 4 for old, n in sizes.items()}
        varied = replace(
            case, extents={label: rounded[n] if label in named else n for label, n in case.extents.items()}
        )
        cost = survey(varied)
        if cost.floor_us > _LEAST_FLOOR_US and cost.bytes < _MOST_BYTES:
            return varied
        longest = max(sizes)
        sizes[longest] = math.ceil(sizes[longest] * 1.3) if cost.bytes < _MOST_BYTES else int(sizes[longest] * 0.9)


def _pair(chooser: random.Random) -> tuple[Chain, list[str]]:
    while True:
        labels = iter(ascii_lowercase)
        counts = [chooser.choice(odds) for odds in ([0, 0, 0, 1, 1, 2], [1, 1, 2, 2, 3, 4], [0, 1, 1, 1, 2, 2, 3])]
        batch, rows, columns, summed = (
            "".join(next(labels) for _ in range(count)) for count in (*counts, chooser.choice([1, 1, 2, 2, 3]))
        )
        tensors = [_shuffled(batch + each, chooser) for each in (rows + summed, columns + summed, rows + columns)]
        if all(2 <= len(tensor) <= 6 for tensor in tensors):
            return partial(one_einsum, "{},{}->{}".format(*tensors)), tensors[:2]


def _chain(chooser: random.Random) -> tuple[Chain, list[str]]:
    """Draws a chain in which each operand has some indices of the product so far, may sum them, and may add more."""
    labels = iter(ascii_lowercase)
    operands = ["".join(next(labels) for _ in range(chooser.randint(2, 4)))]
    products = list(operands)
    for _ in range(chooser.randint(2, 4)):
        live = products[-1]
        common = chooser.sample(live, min(len(live), chooser.choice([1, 1, 2, 2, 3])))
        kept = [label for label in live if label not in common or chooser.random() < 0.35]
        new = [next(labels) for _ in range(max(chooser.choice([0, 1, 1, 1, 2]) * (len(kept) < 4), not kept))]
        operands.append(_shuffled(common + new, chooser))
        products.append(_shuffled(kept + new, chooser))
    if chooser.random() < 0.3:
        first = f"{operands[0]},{operands[1]}->{products[1]}"
        return partial(squared_on_the_way, first, f"{','.join([products[1], *operands[2:]])}->{products[-1]}"), operands
    return partial(one_einsum, f"{','.join(operands)}->{products[-1]}"), operands


def _drawn(
    name: str, dtype: str, draw: Callable[[random.Random], tuple[Chain, list[str]]], chooser: random.Random
) -> Case:
    """Draws a case, and grows its extents at random rates until it reaches its floor. Half the cases are ragged."""
    while True:
        chain, operands = draw(chooser)
        labels = sorted(set("".join(operands)))
        sizes = {label: chooser.uniform(3, 10) for label in labels}
        weights = [0.1 + chooser.expovariate(1) for _ in labels]
        floor_us, grain = _LEAST_FLOOR_US * chooser.uniform(1.05, 5), chooser.choice([1, 8])
        while True:
            extents = {label: round(n) if n < grain else round(n / grain) * grain for label, n in sizes.items()}
            case = Case(name, chain, dtype, ",".join(operands), extents)
            if (cost := survey(case)).floor_us > floor_us or cost.bytes > _MOST_BYTES:
                break
            sizes[chooser.choices(labels, weights)[0]] *= 1.4
        if cost.bytes < _MOST_BYTES:
            return case


SUITES: dict[str, Callable[[int], list[Case]]] = {
    "standard": lambda seed: CASES,
    "odd-even": lambda seed: ODD_AND_EVEN,
    "streams": lambda seed: STREAMS,
    "unseen": lambda seed: [*variants(seed), *chains(seed)],
    "pairs": lambda seed: list(pairs(seed)),
}
"""Each function takes a seed, which only the generated suites use."""
