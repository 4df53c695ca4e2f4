"""The methods of PyTorch's own modules that a trace cannot run as they are.

A transformer takes no fast path for traced arrays, so what that path changes in its result is done here. Each
function gets `torch` as a traced function sees it, the method that it replaces, and that method's arguments.
"""

from __future__ import annotations

import inspect
import math
import sys
from typing import Any

from fusec.frontend.modes import tensor_device
from fusec.frontend.tracing.capture.torch_modules import asked
from fusec.frontend.tracing.capture.views import subject_of
from fusec.frontend.tracing.context.environment import environment
from fusec.frontend.tracing.values import Operation


def _is_inference(torch: Any, layer: Any, source: Any) -> bool:
    """Whether the call is one for which a layer considers its fast path."""
    if layer.training or source.dim() != 3 or torch.is_autocast_enabled("cuda"):
        return False
    return not (torch.is_grad_enabled() and any(each.requires_grad for each in (*layer.parameters(), source)))


def _are_fast_paths_on(module: Any) -> bool:
    return sys.modules["torch"].backends.mha.get_fastpath_enabled()


def _has_fast_attention(attention: Any) -> bool:
    is_plain = attention.batch_first and attention.in_proj_bias is not None and attention.num_heads % 2 == 0
    return is_plain and attention.bias_k is None and not attention.add_zero_attn and _are_fast_paths_on(attention)


def _has_fast_path(layer: Any) -> bool:
    has_hooks = any(each._forward_hooks or each._forward_pre_hooks for each in layer.modules())
    is_plain = layer.activation_relu_or_gelu and layer.norm1.eps == layer.norm2.eps
    return bool(is_plain and not has_hooks and _has_fast_attention(layer.self_attn))


def _hidden(torch: Any, attention: Any, source: Any, mask: Any, padding: Any) -> Any:
    """Which keys the fast path hides, by batch, head and query. It adds the masks, and reads the sum as bools."""
    batch, length = source.shape[:2]
    total = torch.zeros(batch, attention.num_heads, length, length, dtype=source.dtype, device=source.device)
    mask = mask.reshape(total.shape) if mask is not None and mask.dim() == 3 else mask
    for each in (mask, None if padding is None else padding[:, None, None]):
        if each is not None:
            total = total + each if each.is_floating_point() else total.masked_fill(each, -math.inf)
    return total != 0


def _with_nans(result: Any, hidden: Any) -> Any:
    """The fast path gives NaN for a query whose keys are all hidden."""
    return result.masked_fill(hidden.all(-1).any(1).unsqueeze(-1), math.nan)


def _attention(torch: Any, forward: Operation, /, *args: Any, **kwargs: Any) -> Any:
    result, weights = forward(*args, **kwargs)
    given = inspect.signature(forward).bind(*args, **kwargs).arguments
    attention, query, masks = given["self"], given["query"], (given.get("attn_mask"), given.get("key_padding_mask"))
    are_bools = {each.dtype for each in masks if each is not None} == {torch.bool}
    if are_bools and _is_inference(torch, attention, query) and asked(_has_fast_attention, attention):
        environment().scene.ask_identity()
        if query is given["key"] is given["value"]:
            result = _with_nans(result, _hidden(torch, attention, query, *masks))
    return result, weights


def _encoder_layer(
    torch: Any,
    forward: Operation,
    layer: Any,
    src: Any,
    src_mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool = False,
) -> Any:
    """Under a CPU's autocast, the fast path keeps its sums in the lower precision."""
    if not (_is_inference(torch, layer, src) and asked(_has_fast_path, layer)):
        return forward(layer, src, src_mask, src_key_padding_mask, is_causal)
    if src_mask is None and src_key_padding_mask is None:
        result = forward(layer, src)
    else:
        hidden = _hidden(torch, layer.self_attn, src, src_mask, src_key_padding_mask)
        result = _with_nans(forward(layer, src, hidden.flatten(0, 1)), hidden)
    is_lowered = tensor_device() == "cpu" and torch.is_autocast_enabled("cpu") and result.dtype == torch.float32
    return result.to(torch.get_autocast_dtype("cpu")) if is_lowered else result


def _encoder(
    torch: Any,
    forward: Operation,
    encoder: Any,
    src: Any,
    mask: Any = None,
    src_key_padding_mask: Any = None,
    is_causal: bool | None = None,
) -> Any:
    """The fast path drops the padding if it is all at the ends, and gives zeros in its place.

    PyTorch would also look at the mask's values, to see if it is causal. Applying it gives the same.
    """
    result = src
    for layer in encoder.layers:
        result = layer(result, src_mask=mask, is_causal=bool(is_causal), src_key_padding_mask=src_key_padding_mask)
    may_drop = src_key_padding_mask is not None and mask is None and encoder.use_nested_tensor
    if may_drop and _is_inference(torch, encoder.layers[0], src) and asked(_are_fast_paths_on, encoder):
        is_padding = src_key_padding_mask != 0
        is_at_ends = (is_padding[:, :-1] <= is_padding[:, 1:]).all()
        result = result.masked_fill((is_padding & is_at_ends).unsqueeze(-1), 0)
    return result if encoder.norm is None else encoder.norm(result)


def _decoder(torch: Any, forward: Operation, *args: Any, **kwargs: Any) -> Any:
    """Keeps the decoder from looking at its mask's values, to see if it is causal."""
    call = inspect.signature(forward).bind(*args, **kwargs)
    call.arguments["tgt_is_causal"] = bool(call.arguments.get("tgt_is_causal"))
    return forward(*call.args, **call.kwargs)


def _refresh(torch: Any, method: Operation, *objects: Any) -> None:
    """The method stores a module's present weights in it. So it runs as a property does, on the real objects."""
    subject = subject_of(objects[0])
    subject.read(method, *map(subject.scene.operand, objects[1:]), runs_code=True)


def _weight_hook(torch: Any, call: Operation, hook: Any, module: Any, inputs: Any) -> None:
    _refresh(torch, call, hook, module, None)  # these hooks ignore the inputs


STOCK_METHODS: dict[str, Operation] = {
    "MultiheadAttention.forward": _attention,
    "TransformerEncoderLayer.forward": _encoder_layer,
    "TransformerEncoder.forward": _encoder,
    "TransformerDecoder.forward": _decoder,
    **{f"{hook}.__call__": _weight_hook for hook in ("WeightNorm", "SpectralNorm", "BasePruningMethod")},
    "RNNBase._update_flat_weights": _refresh,
}
