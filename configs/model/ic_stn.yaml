# One transformer that refines its own result. docs/zoo.md explains the options.
name: ic_stn
