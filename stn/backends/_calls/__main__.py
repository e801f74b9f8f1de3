"""For the set-up scripts: builds the extension, or says why not. Neither is a failure.

With `--after-input`, the kernels that its test needs are only there once standard input has ended.
"""

import sys

from stn.backends import _calls, call_path

await_kernels = sys.stdin.read if "--after-input" in sys.argv else bool
_calls.build(await_kernels)
await_kernels()
if (path := call_path()).name != "native":
    print(f"stn: calls go through Python: {path.reason}", file=sys.stderr)
