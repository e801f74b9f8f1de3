# One spatial transformer that refines its warp in several passes. For options, see docs/zoo.md.
name: ic_stn
