"""Activations and other elementwise operators.

The branch that is not taken gets a harmless operand, since an infinite slope there would make the gradient NaN.
"""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from fusec.frontend.tracing.operations.elementwise import on_arrays, promoted, with_slopes
from fusec.frontend.tracing.operations.torch import functions as torch_functions
from fusec.frontend.tracing.operations.torch.aten.kernels import KERNELS, Tensor, kernel, require, rounded_once, where
from fusec.frontend.tracing.operations.torch.aten.refusals import refusal


@kernel()
def add(a: Tensor, b: Tensor, alpha: Any = None) -> Tensor:
    return torch_functions.with_alpha("add")(a, b, alpha=alpha)


@kernel()
def sub(a: Tensor, b: Tensor, alpha: Any = None) -> Tensor:
    return torch_functions.with_alpha("subtract")(a, b, alpha=alpha)


@kernel()
def rsub(a: Tensor, b: Tensor, alpha: Any = None) -> Tensor:
    return sub(b, a, alpha)


@kernel()
def threshold(x: Tensor, bound: float, value: float) -> Tensor:
    return x.masked_fill(x <= bound, value)


@kernel()
def hardtanh(x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    """It has the slope 0 on its bounds, in every release."""
    return x.masked_fill(x <= low, low).masked_fill(x >= high, high)


@kernel()
@rounded_once
def hardsigmoid(x: Tensor) -> Tensor:
    return hardtanh(x + 3, 0, 6) / 6


@kernel()
@rounded_once
def hardswish(x: Tensor) -> Tensor:
    return x * hardtanh(x + 3, 0, 6) / 6


@kernel()
def hardshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    return x.masked_fill(x.abs() <= lambd, 0)


@kernel()
def softshrink(x: Tensor, lambd: float = 0.5) -> Tensor:
    require(lambd >= 0, f"softshrink takes no negative lambd, such as {lambd}")
    return where(x.abs() <= lambd, x.detach() * 0, where(x > 0, x - lambd, x + lambd))


@kernel("leaky_relu", "_prelu_kernel")
@rounded_once
def leaky_relu(x: Tensor, slope: Any = 0.01) -> Tensor:
    return where(x > 0, x, x * slope)


@kernel("rrelu_with_noise")
def rrelu(
    x: Tensor, noise: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False, generator: Any = None
) -> Tensor:
    if training:
        raise refusal("rand", "rrelu")
    return leaky_relu(x, (lower + upper) / 2)


@kernel()
@rounded_once
def elu(x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    is_left, factor = x <= 0, alpha * scale
    value = where(is_left, (x * input_scale).expm1() * factor, x * scale)

    def slope() -> Tensor:
        """At 0 it is that of the left side, but the second derivative is that of the right."""
        return where(is_left, (where(x < 0, x, 0) * input_scale).exp() * (factor * input_scale), scale)

    return with_slopes(value, (x, slope))


@kernel()
@rounded_once
def softplus(x: Tensor, beta: float = 1, bound: float = 20) -> Tensor:
    scaled = x * beta
    is_linear = scaled > bound
    value = where(is_linear, x, scaled.exp().log1p() / beta)
    return with_slopes(value, (x, lambda: where(is_linear, 1, where(scaled == bound, bound, scaled).sigmoid())))


@kernel()
@rounded_once
def mish(x: Tensor) -> Tensor:
    return x * softplus(x).tanh()


@kernel()
@rounded_once
def log_sigmoid(x: Tensor) -> Tensor:
    is_left = x < 0
    return where(is_left, x, 0) - where(is_left, x, -x).exp().log1p()


@kernel()
@rounded_once
def glu(x: Tensor, dim: int = -1) -> Tensor:
    require(x.ndim and x.shape[dim] % 2 == 0, f"glu cannot halve axis {dim} of the shape {x.shape}")
    value, gate = x.chunk(2, dim)
    return value * gate.sigmoid()


@kernel()
@rounded_once
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    low, is_clamped = max(eps or 0, 0), eps is not None and eps >= 0
    p = where(x < low, low, where(x > 1 - low, 1 - low, x)) if is_clamped else x

    def slope() -> Tensor:
        is_inside = (x >= low) & (x <= 1 - low)
        inside = where(is_inside, x, 0.5)
        return where(is_inside, 1 / (inside * (1 - inside)), 0 if is_clamped else math.nan)

    return with_slopes((p / (1 - p)).log(), (x, slope))


@kernel()
@rounded_once
def sinc(x: Tensor) -> Tensor:
    is_near = x * x == 0
    angle = where(is_near, 1, x) * math.pi
    return where(is_near, 1 - (where(is_near, x, 0) * math.pi).square() / 6, angle.sin() / angle)


@kernel()
def frac(x: Tensor) -> Tensor:
    return x - x.trunc()


@kernel()
def sgn(x: Tensor) -> Tensor:
    if not x.is_complex():
        return x.sign()
    nonzero = where(x == 0, 1, x)
    return where(x == 0, 0, nonzero / nonzero.abs())


@kernel()
def isposinf(x: Tensor) -> Tensor:
    return x == math.inf


@kernel()
def isneginf(x: Tensor) -> Tensor:
    return x == -math.inf


@kernel()
def nan_to_num(x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None) -> Tensor:
    if x.is_complex():
        return torch_functions.join_parts(*(nan_to_num(part, nan, posinf, neginf) for part in (x.real, x.imag)))
    if not x.is_floating_point():
        return x.clone()
    largest = torch.finfo(x.dtype).max
    lowest, highest = -largest if neginf is None else neginf, largest if posinf is None else posinf
    return where(x.isnan(), nan or 0.0, where(isposinf(x), highest, where(isneginf(x), lowest, x)))


def _times_logarithm(logarithm: str, one: int, x: Any, y: Any) -> Tensor:
    """The product is 0 where x is, unless y is NaN. The logarithm of `one` is 0."""

    @rounded_once
    def product(x: Tensor, y: Tensor) -> Tensor:
        value = where((x == 0) & ~y.isnan(), 0, x * on_arrays(logarithm, y))
        by_x = x, lambda: on_arrays(logarithm, where((x == 0) & (y <= one - 1), one, y))
        return with_slopes(value, by_x, (y, lambda: x / (y if one else y + 1)))

    return product(*promoted(x, y))


KERNELS["xlogy"] = partial(_times_logarithm, "log", 1)
KERNELS["special_xlog1py"] = partial(_times_logarithm, "log1p", 0)


@kernel("special_entr")
@rounded_once
def entropy(x: Tensor) -> Tensor:
    return with_slopes(where(x < 0, -math.inf, where(x == 0, 0, -x * x.log())), (x, lambda: -1 - x.log()))


@kernel()
@rounded_once
def logaddexp2(x: Tensor, y: Tensor) -> Tensor:
    return (x * math.log(2)).logaddexp(y * math.log(2)) / math.log(2)


@kernel()
@rounded_once
def ldexp(x: Tensor, exponent: Tensor) -> Tensor:
    return x * exponent.exp2()


@kernel()
def polar(modulus: Tensor, angle: Tensor) -> Tensor:
    """PyTorch takes the gradient along the result's own direction, which a negative modulus turns round."""
    modulus = with_slopes(modulus, (modulus, lambda: on_arrays("sign", modulus)))
    return torch_functions.join_parts(modulus * angle.cos(), modulus * angle.sin())
