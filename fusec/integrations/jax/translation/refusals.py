"""Why a primitive is not translated."""

from __future__ import annotations

from fusec.errors import FusecTypeError
from fusec.integrations.jax.translation.steps import Step

_BY_REASON = {
    "kernels do not sort": "sort top_k approx_top_k",
    "kernels have no solvers and no factorisations": (
        "cholesky cholesky_update custom_linear_solve eig eigh geqp3 geqrf hessenberg householder_product lu "
        "lu_pivots_to_permutation ormqr qr schur svd triangular_solve tridiagonal tridiagonal_solve"
    ),
    "kernels have no Fourier transform": "fft",
    "kernels draw no random numbers": (
        "random_bits random_clone random_fold_in random_gamma random_seed random_split random_unwrap random_wrap "
        "rng_bit_generator rng_uniform threefry2x32"
    ),
    "the number of its trips is not known while tracing": "while",
    "a kernel cannot call back to the host": "debug_callback debug_print io_callback pure_callback",
    "a kernel sees only its own device": (
        "all_gather all_gather_invariant all_to_all axis_index pbroadcast pmax pmin ppermute psum psum_invariant "
        "ragged_all_to_all reduce_scatter shard_map"
    ),
    "it is computed by an iteration that depends on the values": (
        "igamma igamma_grad_a igammac polygamma regularized_incomplete_beta zeta"
    ),
    "a fused function has no mutable references": "addupdate freeze get new_ref swap",
}
_REASONS = {name: reason for reason, names in _BY_REASON.items() for name in names.split()}


def refusal(
    step: Step, reason: str | None = None, advice: str = "call it outside the fused function"
) -> FusecTypeError:
    reason = reason or _REASONS.get(step.name, "fusec has no translation for it")
    caller = f" (in {step.caller})" if step.caller not in ("", step.name) else ""
    return FusecTypeError(f"JAX's {step.name}{caller} cannot be traced, since {reason}: {advice}")
