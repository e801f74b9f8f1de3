"""The autograd functions of the operators, and the default rules for derivatives and vmap."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stn._base import torch_private
from stn.functional._ops.interface import OperatorLike


def _save_for_backward(op: OperatorLike, ctx: Any, args: Sequence[Any], outputs: Any) -> None:
    kept, ctx.saved_options = op.keep(outputs, *args)
    ctx.save_for_backward(*kept)
    # Keep autograd from allocating zero gradients for extra outputs, such as max pooling's indices.
    ctx.set_materialize_grads(False)
    if type(outputs) is tuple:
        ctx.mark_non_differentiable(*outputs[1:])


def _function(op: OperatorLike, **methods: Callable[..., Any]) -> Callable[..., Any]:
    def backward(ctx: Any, grad: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
        needed = ctx.needs_input_grad
        grads = (
            () if grad is None else op.backward(grad, needed, ctx.saved_tensors, ctx.saved_options)
        )
        return (*grads, *[None] * (len(needed) - len(grads)))

    members = {name: staticmethod(f) for name, f in {**methods, "backward": backward}.items()}
    function: Any = type(f"Stn{type(op).__name__}", (torch.autograd.Function,), members)
    return function.apply  # type: ignore[no-any-return]


def plain_function(op: OperatorLike) -> Callable[..., Any]:
    """Return the `apply` of an autograd.Function that supports only reverse-mode autograd."""

    def forward(ctx: Any, *args: Any) -> Any:
        outputs = op.untracked(*args)
        _save_for_backward(op, ctx, args, outputs)
        return outputs

    return _function(op, forward=forward)


def transform_function(op: OperatorLike) -> Callable[..., Any]:
    """Like `plain_function`, but the result also supports torch.func and forward-mode autograd."""

    def forward(*args: Any) -> Any:
        return op.untracked(*args)

    def setup_context(ctx: Any, args: Sequence[Any], outputs: Any) -> None:
        _save_for_backward(op, ctx, args, outputs)
        extras = outputs[1:] if type(outputs) is tuple else ()
        ctx.options, ctx.for_tangent = args[op.count :], (*args[: op.count], *extras)

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        tensors, extras = ctx.for_tangent[: op.count], ctx.for_tangent[op.count :]
        tangent = op.tangent(tangents[: op.count], extras, *tensors, *ctx.options)
        return (tangent, *[None] * len(extras)) if extras else tangent

    return _function(op, forward=forward, setup_context=setup_context, jvp=jvp, vmap=op.vmap_rule)


def _reference_pullback(
    op: OperatorLike, chosen: Sequence[int], args: Sequence[Any]
) -> tuple[Tensor, Any]:
    def reference(*tensors: Tensor) -> Tensor:
        replaced = dict(zip(chosen, tensors, strict=True))
        return op.reference(*[replaced.get(i, arg) for i, arg in enumerate(args)])  # type: ignore[no-any-return]

    return torch.func.vjp(reference, *[args[i] for i in chosen])[:2]


def reference_gradients(
    op: OperatorLike, grad: Tensor, needed: Sequence[bool], args: Sequence[Any]
) -> list[Tensor | None]:
    """Compute the gradients of the operator's inputs by differentiating its reference code."""
    chosen = [i for i in range(op.count) if needed[i]]
    _, pullback = _reference_pullback(op, chosen, args)
    grads = dict(zip(chosen, pullback(grad), strict=True))
    return [grads.get(i) for i in range(op.count)]


def reference_tangent(
    op: OperatorLike, tangents: Sequence[Tensor | None], args: Sequence[Any]
) -> Tensor:
    # Compute the forward-mode derivative (jvp) with two reverse-mode passes, because forward mode
    # is disabled inside a jvp rule. `pullback` is linear, so its own vjp is the jvp that is needed.
    chosen = [i for i, t in enumerate(tangents) if t is not None and args[i].is_floating_point()]
    output, pullback = _reference_pullback(op, chosen, args)
    pushforward = torch.func.vjp(pullback, torch.zeros_like(output))[1]
    return pushforward(tuple(tangents[i] for i in chosen))[0]  # type: ignore[no-any-return]


def input_gradients(function: Callable[..., Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Any:
    """Return the gradients of `function` with respect to `inputs`, given its output's gradient.

    This also works inside an operator's implementation, where the dispatcher has disabled autograd.
    """
    with torch_private.reenable_autograd():
        _, pullback, *_ = torch.func.vjp(function, *inputs)
        return pullback(grad)


def sum_broadcast_gradients(
    grads: Sequence[Tensor | None], inputs: Sequence[Tensor], needed: Sequence[bool]
) -> list[Tensor | None]:
    """Sum each gradient over the batch if its input was broadcast from a batch size of 1.

    Gradients that are not needed are replaced by None.
    """
    return [
        None
        if grad is None or not wanted
        else grad
        if grad.shape[0] == input.shape[0]
        else grad.sum(0, keepdim=True)
        for grad, input, wanted in zip(grads, inputs, needed, strict=False)
    ]


def merge_batches(
    size: int, dims: Sequence[int | None], tensors: Sequence[Tensor], shareable: Sequence[bool] = ()
) -> tuple[list[Tensor], int]:
    """Merge vmap's dimension into the batch dimension of each tensor.

    `size` is the length of vmap's dimension, and `dims` gives its position in each tensor. If
    `shareable[i]` is true and tensor i holds a single sample, that tensor keeps a batch size of 1,
    so that the operator can broadcast it.

    Returns:
        The merged tensors, and the batch size before merging.
    """
    lifted = [
        t.unsqueeze(0) if d is None else t.movedim(d, 0) for t, d in zip(tensors, dims, strict=True)
    ]
    (batch,) = torch.broadcast_shapes(*[t.shape[1:2] for t in lifted])
    merged = [
        t[0]
        if shareable and shareable[i] and t.shape[:2] == (1, 1)
        else t.expand(size, batch, *t.shape[2:]).flatten(0, 1)
        for i, t in enumerate(lifted)
    ]
    return merged, batch


def split_batch(outputs: Any, size: int, batch: int) -> Any:
    if isinstance(outputs, tuple):
        return tuple(split_batch(output, size, batch) for output in outputs)
    return outputs.unflatten(0, (size, batch))
