# Reads the text in each image.
name: text
pattern: null  # A regular expression that finds the label in a file's relative path.
# The reading direction, `ltr` (left to right) or `rtl` (right to left). By default, it is inferred
# from the labels. Set it to `visual` if the labels list the characters from left to right, as they
# appear in the image.
direction: null
