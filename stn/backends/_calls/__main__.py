"""Build the C++ extension, or print why it cannot be built. The setup scripts run this module.

The exit status is 0 even if the build fails.

The build ends with a self-test, which needs the compiled CPU kernels. With `--after-input`, the
self-test waits until this process's standard input is closed. Use that option if another process is
still compiling the CPU kernels, and close the input when they are ready.
"""

import sys

from stn.backends import _calls, call_path

await_kernels = sys.stdin.read if "--after-input" in sys.argv else bool
_calls.build(await_kernels)
await_kernels()
if (path := call_path()).name != "native":
    print(f"stn: calls go through Python: {path.reason}", file=sys.stderr)
