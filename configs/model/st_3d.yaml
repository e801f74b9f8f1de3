# Warps a volume, sums it along its depth, then applies a 2D CNN. See docs/zoo.md.
name: st_3d
