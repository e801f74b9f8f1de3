"""What `stn doctor` checks on one device, without the packages that training needs."""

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
    sys.exit(f"wrong: {', '.join(failed)}")
if (path := call_path(device)).name != "native":
    sys.exit(f"calls go through Python: {path.reason}")
