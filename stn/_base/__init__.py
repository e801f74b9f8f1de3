"""Utilities for all other packages of `stn`. This package imports none of those packages."""
