"""The package's version, in its own file so that importing it can't cause an import cycle."""

__version__ = "0.4.0"
