# Straightens text with a thin-plate spline, then reads it. docs/text.md explains the options.
name: st_crnn
