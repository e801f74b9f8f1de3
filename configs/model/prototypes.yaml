# Learns prototypes of unlabeled images. docs/prototypes.md explains the options.
name: prototypes
