"""What is left out of PyTorch, and why."""

from __future__ import annotations

from fusec.errors import FusecTypeError

_OUTSIDE = "call it outside the fused function"

_REASONS = {
    "it draws random numbers": (
        "draw them outside the fused function and pass them in, or for dropout use p=0 or eval mode",
        "rand gumbel_softmax fractional_max_pool2d fractional_max_pool2d_with_indices fractional_max_pool3d "
        "fractional_max_pool3d_with_indices",
    ),
    "it sorts": (_OUTSIDE, "sort argsort msort topk kthvalue median nanmedian mode quantile nanquantile"),
    "the shape of its result depends on the values": (
        f"use where() with a mask, or {_OUTSIDE}",
        "nonzero argwhere masked_select unique unique_consecutive",
    ),
    "it needs a tensor's values, which are not known while tracing": (
        f"keep the result a tensor, or {_OUTSIDE}",
        "item tolist numpy equal allclose is_nonzero apply_ map_ map2_",
    ),
    "it depends on how a tensor lies in memory": (
        "use slices, unfold(), expand() or reshape()",
        "as_strided as_strided_ as_strided_scatter stride storage_offset is_contiguous is_set_to set_ resize_ "
        "resize_as_ data_ptr storage untyped_storage share_memory_ pin_memory",
    ),
    "it belongs to autograd": (
        f"use fusec.vjp, or {_OUTSIDE}",
        "backward requires_grad_ retain_grad register_hook detach_",
    ),
    "its bins come from the values": (f"use bucketize() and bincount(), or {_OUTSIDE}", "histc histogram"),
    "it takes a step for each time": (_OUTSIDE, "ctc_loss"),
    "it changes the table in place": ("leave out max_norm, and rescale the rows outside", "embedding_renorm_"),
    "it is a solver or a factorisation": (
        _OUTSIDE,
        "linalg_cholesky_ex linalg_inv_ex linalg_solve_ex linalg_solve_triangular linalg_lstsq linalg_lu linalg_qr "
        "linalg_lu_factor_ex linalg_eig linalg_eigh linalg_eigvals linalg_eigvalsh linalg_svd linalg_svdvals "
        "linalg_det linalg_slogdet linalg_pinv linalg_matrix_exp cholesky cholesky_solve cholesky_inverse "
        "linalg_lu_solve linalg_ldl_factor_ex linalg_ldl_solve linalg_householder_product triangular_solve geqrf ormqr",
    ),
    "it is a special function for which fusec has no kernel": (
        _OUTSIDE,
        "frexp gcd lcm igamma igammac polygamma special_gammainc special_gammaincc special_zeta special_airy_ai "
        "special_spherical_bessel_j0 special_modified_bessel_k0 special_modified_bessel_k1 "
        "special_scaled_modified_bessel_k0 special_scaled_modified_bessel_k1",
    ),
    "it is a Fourier transform": (f"multiply by its matrix, or {_OUTSIDE}", "_fft_c2c _fft_r2c _fft_c2r stft istft"),
    "it is a kernel for one card's formats": (
        f"use matmul() or einsum(), or {_OUTSIDE}",
        "grouped_mm scaled_mm scaled_grouped_mm _grouped_mm _scaled_mm _scaled_mm_v2 _scaled_grouped_mm_v2",
    ),
}

LEFT_OUT = {name: (reason, advice) for reason, (advice, names) in _REASONS.items() for name in names.split()}
"""For the names of functions and of operators: why each is not traced, and what to do."""


def refusal(name: str, caller: str | None = None) -> FusecTypeError:
    """The error for a function, or for an operator that the function `caller` is made of."""
    reason, advice = LEFT_OUT.get(name) or LEFT_OUT.get(name.removesuffix("_")) or ("", _OUTSIDE)
    if not reason:
        reason = "fusec has no formula for " + ("it" if caller in (None, name) else f"its step {name}")
    return FusecTypeError(f"torch.{caller or name} cannot be traced, since {reason}: {advice}")
