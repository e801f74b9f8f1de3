# A 3D transformer, a sum over depth and a 2D CNN. docs/zoo.md explains the options.
name: st_3d
