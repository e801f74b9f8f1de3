"""Every kernel's twin in plain torch. Private: use ``stn.functional``.

The twins serve devices without native kernels and installs without a compiler. They also supply
higher derivatives, and the standard operators that stand for ours in an exported model. Their
arguments have been checked.
"""
