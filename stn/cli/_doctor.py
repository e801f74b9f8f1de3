"""The `stn doctor` command, which prints versions and checks the installed kernels."""

import platform

import torch

from stn._checkpoints.header import versions
from stn.backends import _calls
from stn.functional import _report

_EXTRAS = ("onnx", "onnxscript", "onnxruntime", "tensorboard", "mlflow", "wandb", "optuna")


def doctor() -> int:
    print(f"{'system':14}{platform.platform()}, {torch.get_num_threads()} threads")
    for name, version in (versions() | versions(_EXTRAS)).items():
        print(f"{name:14}{version or 'not installed'}")
    print(flush=True)
    _calls.build()
    checks = _report.report()
    for check in checks:
        print(f"{'ok' if check.ok else 'FAILED':8}{check.name}: {check.detail}")
    return 0 if all(check.ok for check in checks) else 1
