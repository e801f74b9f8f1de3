# Reads the text in each image.
name: text
# A regular expression that extracts each image's label (its text) from its relative file path.
pattern: null
# The reading direction, `ltr` (left to right) or `rtl` (right to left). By default, it is inferred
# from the labels. Set it to `visual` if the labels list the characters from left to right, as they
# appear in the image.
direction: null
