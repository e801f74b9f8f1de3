"""Tests each CUDA kernel before its first use on a type of GPU.

The test compares the kernel's results with those of the reference implementation in plain PyTorch.

A kernel is compiled separately for each combination of dtypes and options. Each such "variant" is
tested. NVIDIA's compiler generates different machine code for each architecture and in each
release, and some of that code has been wrong. Only a test on the user's own GPU can show that the
code for that GPU is correct.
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

_check_lock = threading.Lock()


class Permission(enum.Enum):
    """Whether an operator call may launch its CUDA kernels."""

    GIVEN = enum.auto()
    REFUSED = enum.auto()
    # Refused for now, because the kernels are untested, and they cannot be tested until the current
    # CUDA graph capture ends.
    AFTER_CAPTURE = enum.auto()


def check_before_launch(
    op: OperatorLike, args: Sequence[Any], outputs: Sequence[Tensor], launches: Launches
) -> Permission:
    """Return whether this call of the operator `op` may launch its CUDA kernels.

    Any kernel that has not passed a test on this type of GPU is first compared with the reference
    implementation. If a kernel has failed that test, the launch is refused and the user is warned
    once.
    """
    gpu, verdicts = launches.gpu, launches.gpu.verdicts
    if verdicts is None:
        return Permission.GIVEN

    def with_outcome(outcome: str) -> list[Verdict]:
        found = (verdicts.of(str(variant)) for variant in launches.variants)
        return [verdict for verdict in found if verdict and verdict.outcome == outcome]

    for variant in launches.variants:
        if with_outcome(FAILED) or _has_passed(verdicts, str(variant)):
            continue
        if gpu.is_capturing():
            _warn(
                verdicts,
                "capture",
                f"stn cannot check its kernel for {op.name} during a graph capture, so the CUDA "
                "graph uses the slower reference implementation; make the same calls once before "
                "you capture them",
            )
            return Permission.AFTER_CAPTURE
        with _check_lock:
            _check(op, args, outputs, launches, variant, verdicts)
    if not (failed := with_outcome(FAILED)):
        return Permission.GIVEN
    fault = (
        f"the CUDA kernel {failed[0].variant} gives wrong results on {verdicts.card}: "
        f"{failed[0].detail}"
    )
    _select.raise_if_forced("cuda", Unavailable(fault))
    _warn(
        verdicts,
        failed[0].variant,
        f"stn is using its slower reference implementation for some calls of {op.name}, because "
        f"{fault}. Please report this to stn-toolkit's maintainers, with the full output of "
        "`stn doctor`.",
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
    """Test one compiled kernel (`variant`) on small inputs, and store the result in `verdicts`."""
    device, on_callers_stream = outputs[0].device, launches.gpu.waiting_allowed()

    def work() -> None:
        stand_in = stand_ins.find(op, args, outputs, launches, variant)
        if stand_in is None:
            reason = "this compiled kernel is used only for inputs that are too large to test"
            verdicts.keep(Verdict(str(variant), SKIPPED, reason))
            return
        with on_callers_stream:
            fault = _fault(op, stand_in, device)
        # A call may launch several kernels. If its result is wrong, any of them that is still
        # untested may be the cause. So store the same outcome for all the untested kernels.
        for name in map(str, stand_in.variants):
            known = verdicts.of(name)
            if known is None or known.outcome == SKIPPED:
                verdicts.keep(Verdict(name, FAILED if fault else PASSED, fault))

    # Run the test in a new thread, so that it is independent of the caller's thread-local settings.
    # These include autocast, torch.func, dispatch modes, saved-tensor hooks and the default device,
    # which could change the test or record its operations.
    with ThreadPoolExecutor(1, "stn-first-use") as pool:
        pool.submit(work).result()


def _fault(op: OperatorLike, stand_in: stand_ins.StandIn, device: torch.device) -> str:
    """Describe how the kernels' results differ from the reference, or return "" if they agree.

    `stand_in` is the small test call that launches the kernels.
    """
    options = list(stand_in.args.values())[op.count :]

    def attempt(seed: int) -> str:
        cpu_inputs, device_inputs = stand_in.inputs(seed, device)
        results = [result.cpu() for result in _as_sequence(stand_in.program.run(*device_inputs))]
        # Run the reference on the CPU, because torch's own CUDA kernels come from the same compiler
        # and could have the same fault.
        return disagreement(
            results, lambda *tensors: _as_sequence(op.reference(*tensors, *options)), cpu_inputs
        )

    # Report a failure only if it occurs again with different random inputs, because a reported
    # failure disables the kernel permanently.
    return attempt(0) and (attempt(1) or attempt(2))


def _as_sequence(outputs: Any) -> Sequence[Tensor]:
    return [outputs] if isinstance(outputs, Tensor) else outputs
