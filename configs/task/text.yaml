# A string for each picture.
name: text
pattern: null  # a regular expression that finds the label in a file's relative path
direction: null  # ltr or rtl, by default from the labels; visual if they run left to right as drawn
