"""Build the C++ extension, or print why it cannot be built. The setup scripts run this module.

The exit status is 0 even if the build fails. The extension's self-test needs the CPU kernels. If
another process is still compiling them, pass `--after-input`, and close this process's standard
input once they are ready. The self-test waits until then.
"""

import sys

from stn.backends import _calls, call_path

await_kernels = sys.stdin.read if "--after-input" in sys.argv else bool
_calls.build(await_kernels)
await_kernels()
if (path := call_path()).name != "native":
    print(f"stn: calls go through Python: {path.reason}", file=sys.stderr)
