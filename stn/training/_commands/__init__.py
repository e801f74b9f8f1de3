"""The implementations of `stn train`, `stn eval`, `stn predict` and `stn export`."""
