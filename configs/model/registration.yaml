# Aligns pairs of images or volumes, without labels. docs/zoo.md explains the options.
name: registration
transform: diffeomorphic
localizer_widths: [16, 32]
localizer_features: 64
localizer_size: null
widths: [16, 32, 32]
stride: 2
transform_options: {}
bounds: null
penalties: {identity: 0.0, scale: 0.0, bending: 0.0, folding: 0.0, smoothness: 0.01, equivariance: 0.0}
padding_mode: zeros
