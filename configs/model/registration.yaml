# Aligns pairs of images or volumes, without labels. docs/zoo.md explains the options.
name: registration
transform: diffeomorphic
smoothness: 0.01
localizer_widths: [16, 32]
localizer_features: 64
localizer_size: null
widths: [16, 32, 32]
stride: 2
transform_options: {}
padding_mode: zeros
