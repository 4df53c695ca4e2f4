"""Special functions that are made of the IR's."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from fusec.frontend.tracing.operations import special
from fusec.frontend.tracing.operations.torch.aten.kernels import KERNELS, Tensor, kernel, require, rounded_once
from fusec.frontend.tracing.operations.torch.releases import bessel
from fusec.frontend.tracing.values import is_number

KERNELS |= {"special_ndtri": rounded_once(special.ndtri), "special_log_ndtr": rounded_once(special.log_ndtr)}
KERNELS |= {f"special_i{order}e": rounded_once(partial(special.scaled_bessel, order)) for order in (0, 1)}
KERNELS["digamma"] = rounded_once(special.digamma)


@kernel()
@rounded_once
def mvlgamma(x: Tensor, p: int) -> Tensor:
    require(p >= 1, f"mvlgamma takes a positive p, not {p}")
    return sum((x - step / 2).lgamma() for step in range(p)) + p * (p - 1) * math.log(math.pi) / 4


KERNELS |= {f"special_bessel_{name}": partial(bessel, name) for name in ("j0", "j1", "y0", "y1")}
KERNELS |= {f"special_modified_bessel_{name}": partial(bessel, name) for name in ("i0", "i1")}


def _chebyshev(x: Tensor, k: int, last: Tensor, before: Tensor) -> Tensor:
    return 2 * x * last - before


_POLYNOMIALS: dict[str, tuple[int, int, Callable[..., Tensor]]] = {
    "chebyshev_polynomial_t": (1, 0, _chebyshev),
    "chebyshev_polynomial_u": (2, 0, _chebyshev),
    "chebyshev_polynomial_v": (2, -1, _chebyshev),
    "chebyshev_polynomial_w": (2, 1, _chebyshev),
    "hermite_polynomial_h": (2, 0, lambda x, k, last, before: 2 * x * last - 2 * k * before),
    "hermite_polynomial_he": (1, 0, lambda x, k, last, before: x * last - k * before),
    "laguerre_polynomial_l": (-1, 1, lambda x, k, last, before: ((2 * k + 1 - x) * last - k * before) / (k + 1)),
    "legendre_polynomial_p": (1, 0, lambda x, k, last, before: ((2 * k + 1) * x * last - k * before) / (k + 1)),
}
"""For each family: the slope and the intercept at degree 1, and the step from degree k to the next."""


@rounded_once
def _polynomial(name: str, x: Tensor, degree: Any) -> Tensor:
    """PyTorch gives these no gradient."""
    require(is_number(degree), "a polynomial whose degree is a tensor cannot be traced: pass a number")
    slope, intercept, step = _POLYNOMIALS[name.removeprefix("shifted_")]
    x = x.detach() * 2 - 1 if name.startswith("shifted_") else x.detach()
    before, last = x.new_ones(x.shape), x * slope + intercept
    for k in range(1, int(degree)):
        before, last = last, step(x, k, last, before)
    return last if degree >= 1 else before * (degree > -1)


for _name in [*_POLYNOMIALS, *(f"shifted_chebyshev_polynomial_{kind}" for kind in "tuvw")]:
    KERNELS[f"special_{_name}"] = partial(_polynomial, _name)
