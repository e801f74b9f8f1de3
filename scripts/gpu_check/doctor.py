"""Run the checks of `stn doctor` on one device, without importing the training dependencies."""

import sys

import torch

from stn.backends import _calls, call_path
from stn.functional._report import report

device = sys.argv[1]
name = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
print(f"torch {torch.__version__} on {name}")
_calls.build()
checks = [check for check in report() if check.name.startswith(device)]
for check in checks:
    print(f"{check.name}: {check.detail}")
if failed := [check.name for check in checks if not check.ok]:
    sys.exit(f"these checks failed: {', '.join(failed)}. See doctor.log for the details.")
if (path := call_path(device)).name != "native":
    sys.exit(f"operators use the slower Python call path, not the native one: {path.reason}")
