"""The losses that PyTorch does not make of other operators."""

from __future__ import annotations

from fusec.frontend.tracing.operations import creation
from fusec.frontend.tracing.operations.creation import astype
from fusec.frontend.tracing.operations.elementwise import with_slopes
from fusec.frontend.tracing.operations.torch.aten.kernels import (
    Tensor,
    kernel,
    require,
    require_when_run,
    rounded_once,
    where,
)
from fusec.frontend.tracing.operations.torch.aten.layers import rows_of
from fusec.frontend.tracing.operations.torch.aten.subscripting import gather

_NONE, _MEAN, _SUM = range(3)
_LEAST_LOGARITHM, _LEAST_VARIANCE = -100, 1e-12


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    if reduction == _NONE:
        return losses
    return losses.mean() if reduction == _MEAN else losses.sum()


@kernel()
@rounded_once
def mse_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced((x - target).square(), reduction)


@kernel()
@rounded_once
def smooth_l1_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1) -> Tensor:
    require(beta >= 0, f"smooth_l1_loss takes no negative beta, such as {beta}")
    error = x - target
    is_far = error.abs() >= beta  # which a NaN is not, so that it reaches the gradient
    near = where(is_far, 0, error)
    return _reduced(where(is_far, error.abs() - 0.5 * beta, near * near * 0.5 / (beta or 1)), reduction)


@kernel()
@rounded_once
def huber_loss(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1) -> Tensor:
    require(delta > 0, f"huber_loss takes a positive delta, not {delta}")
    return smooth_l1_loss(x, target, reduction, delta) * delta


@kernel()
@rounded_once
def soft_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _reduced((-x * target).exp().log1p(), reduction)


@kernel()
@rounded_once
def binary_cross_entropy(p: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN) -> Tensor:
    require_when_run((p.minimum(target) >= 0) & (p.maximum(target) <= 1), "a probability is not between 0 and 1")
    losses = (target - 1) * (-p).log1p().clamp(min=_LEAST_LOGARITHM) - target * p.log().clamp(min=_LEAST_LOGARITHM)
    by_p = p, lambda: (p - target) / ((1 - p) * p).clamp(min=_LEAST_VARIANCE)
    losses = with_slopes(losses, by_p, (target, lambda: -p.logit()))
    return _reduced(losses if weight is None else losses * weight, reduction)


def _at_target(x: Tensor, target: Tensor, axis: int) -> tuple[Tensor, Tensor]:
    """A mask of each sample's class, and the value there. A masked sum fuses with the steps that give the values."""
    is_target = target.unsqueeze(axis) == creation.positions(x.shape, axis)
    return is_target, where(is_target, x, 0).sum(axis)


def _class_weights(x: Tensor, axis: int, weight: Tensor | None, target: Tensor) -> Tensor:
    """The weight of each sample's class. Reading it also checks that there is such a class."""
    classes = x.shape[axis]
    require(weight is None or weight.shape == (classes,), f"there must be one weight for each of {classes} classes")
    return rows_of(x.new_ones(classes) if weight is None else astype(weight, x.ir_dtype).detach(), target)


@kernel("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int) -> tuple[Tensor, Tensor]:
    wide, axis = astype(x, x.ir_dtype.arithmetic, copy=False), min(x.ndim - 1, 1)
    target = target.squeeze() if x.ndim == 1 else target
    fits = x.ndim and target.shape == (*x.shape[:axis], *x.shape[axis + 1 :])
    require(fits, f"targets of the shape {target.shape} do not fit scores of the shape {x.shape}")
    is_counted = target.long() != ignored
    weights = where(is_counted, _class_weights(wide, axis, weight, where(is_counted, target, 0)), 0)
    losses, total = where(is_counted, -_at_target(wide, target, axis)[1] * weights, 0), weights.sum()
    result = losses.sum() / total if reduction == _MEAN else _reduced(losses, reduction)
    return result.to(x.dtype), total.to(x.dtype)


@kernel()
def multi_margin_loss(
    x: Tensor, target: Tensor, p: int = 1, margin: float = 1, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    require(p in (1, 2) and x.ndim <= 2, "multi_margin_loss takes at most a matrix, and p=1 or p=2")
    rows = x if x.ndim == 2 else x.view(1, -1)
    classes = target.reshape(len(rows))
    is_target, chosen = _at_target(rows, classes, 1)
    excess = margin - chosen.unsqueeze(1) + rows
    losses = where(~is_target & (excess > 0), excess**p, 0).mean(1) * _class_weights(rows, 1, weight, classes)
    return _reduced(losses.view(target.shape), reduction)


@kernel()
def multilabel_margin_loss(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    """A sample's classes are those before the first negative one."""
    require(x.ndim <= 2 and x.shape == target.shape, f"targets of {target.shape} do not fit scores of {x.shape}")
    rows, classes = (each if each.ndim else each[None] for each in (x, target))
    is_listed = (classes < 0).cumsum(-1) == 0
    is_same = classes.unsqueeze(-1) == creation.positions(rows.shape[-1:], 0)
    is_other = ~(is_listed.unsqueeze(-1) & is_same).any(-2, True)
    excess = 1 - gather(rows, -1, where(is_listed, classes, 0)).unsqueeze(-1) + rows.unsqueeze(-2)
    return _reduced(where(is_listed.unsqueeze(-1) & is_other & (excess > 0), excess, 0).sum(-2).mean(-1), reduction)
