# Aligns pairs of scans, coarse to fine. docs/registration.md explains the options.
name: pyramid
