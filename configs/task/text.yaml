# Reads the text in each image.
name: text
# A regular expression that extracts each image's label (its text) from its relative file path.
pattern: null
# The text's direction: `ltr` (left to right), `rtl` (right to left) or `visual`. By default, it is
# inferred from the labels. With `ltr` and `rtl`, the labels list characters in reading order. Use
# `visual` for right-to-left text whose labels start with the leftmost character in the image.
direction: null
