"""A reference implementation of every kernel in plain PyTorch.

This package is private; use ``stn.functional``. The reference implementations run on devices that
have no compiled kernels, and in installations without a compiler. They also provide higher
derivatives, and the standard operators that replace stn's operators in an exported model. They
assume that the caller has validated their arguments.
"""
