# Log-polar resampling about a predicted origin. docs/zoo.md explains the options.
name: polar
