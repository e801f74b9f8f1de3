"""Compares each CUDA variant with its twin before its first use on a card.

NVIDIA's compiler makes other machine code for each architecture and in each release, and some of
that has been wrong. Only the user's own card can show that its code is right.
"""

from __future__ import annotations

import enum
import threading
import warnings
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from stn._base.errors import FallbackWarning
from stn.backends import _select
from stn.backends._base import Unavailable
from stn.backends._cuda._backend import Launches
from stn.backends._cuda._launch import Variant
from stn.backends._cuda._verdicts import FAILED, PASSED, SKIPPED, Verdict, Verdicts
from stn.functional._ops import stand_ins
from stn.functional._ops.agreement import disagreement
from stn.functional._ops.interface import OperatorLike

_checking = threading.Lock()


class Permission(enum.Enum):
    """Whether a call may launch its kernels."""

    GIVEN = enum.auto()
    REFUSED = enum.auto()
    AFTER_CAPTURE = enum.auto()  # a check waits for the GPU, which a capture forbids


def ask(
    op: OperatorLike, args: Sequence[Any], outputs: Sequence[Tensor], launches: Launches
) -> Permission:
    """Check the call's variants that are new to this card, and warn of one that failed."""
    gpu, verdicts = launches.gpu, launches.gpu.verdicts
    if verdicts is None:
        return Permission.GIVEN

    def have(outcome: str) -> list[Verdict]:
        found = (verdicts.of(str(variant)) for variant in launches.variants)
        return [verdict for verdict in found if verdict and verdict.outcome == outcome]

    for variant in launches.variants:
        if have(FAILED) or _has_passed(verdicts, str(variant)):
            continue
        if gpu.is_capturing():
            _warn(
                verdicts,
                "capture",
                f"stn can't check its kernel for {op.name} during a graph capture, so the graph "
                "gets slower plain torch; make the same calls once before you capture them",
            )
            return Permission.AFTER_CAPTURE
        with _checking:
            _check(op, args, outputs, launches, variant, verdicts)
    if not (failed := have(FAILED)):
        return Permission.GIVEN
    fault = (
        f"the CUDA kernel {failed[0].variant} gives wrong results on {verdicts.card}: "
        f"{failed[0].detail}"
    )
    _select.insist("cuda", Unavailable(fault))
    _warn(
        verdicts,
        failed[0].variant,
        f"stn is using slower plain torch for some calls of {op.name}, because {fault}. Please "
        "report this to stn-toolkit's maintainers, with all that `stn doctor` prints.",
    )
    return Permission.REFUSED


def _has_passed(verdicts: Verdicts, variant: str) -> bool:
    verdict = verdicts.of(variant)
    return verdict is not None and verdict.outcome == PASSED


def _warn(verdicts: Verdicts, topic: str, message: str) -> None:
    if topic not in verdicts.warned:
        verdicts.warned.add(topic)
        warnings.warn(message, FallbackWarning, stacklevel=2)


def _check(
    op: OperatorLike,
    args: Sequence[Any],
    outputs: Sequence[Tensor],
    launches: Launches,
    variant: Variant,
    verdicts: Verdicts,
) -> None:
    device, on_callers_stream = outputs[0].device, launches.gpu.waiting_allowed()

    def work() -> None:
        stand_in = stand_ins.find(op, args, outputs, launches, variant)
        if stand_in is None:
            verdicts.keep(Verdict(str(variant), SKIPPED, "no small call launches it"))
            return
        with on_callers_stream:
            fault = _fault(op, stand_in, device)
        # Of several kernels in one call, any that has not passed before may be the wrong one.
        for name in map(str, stand_in.variants):
            known = verdicts.of(name)
            if known is None or known.outcome == SKIPPED:
                verdicts.keep(Verdict(name, FAILED if fault else PASSED, fault))

    # Autocast, torch.func, dispatch modes, saved-tensor hooks and the default device all belong to
    # a thread, so in a new one none of the caller's modes sees the check or changes it.
    with ThreadPoolExecutor(1, "stn-first-use") as pool:
        pool.submit(work).result()


def _fault(op: OperatorLike, stand_in: stand_ins.StandIn, device: torch.device) -> str:
    """How the kernels' results differ from the twin's, or "" if they don't."""
    options = list(stand_in.args.values())[op.count :]

    def attempt(seed: int) -> str:
        here, there = stand_in.inputs(seed, device)
        results = [result.cpu() for result in _several(stand_in.program.run(*there))]
        # On the CPU, since torch's own CUDA code comes from the same compiler.
        return disagreement(results, lambda *tensors: _several(op.twin(*tensors, *options)), here)

    # A failure is for good, so other values must confirm it.
    return attempt(0) and (attempt(1) or attempt(2))


def _several(outputs: Any) -> Sequence[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else outputs
