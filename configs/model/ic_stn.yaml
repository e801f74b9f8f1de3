# One transformer, applied repeatedly to refine its warp. docs/zoo.md explains the options.
name: ic_stn
