# Predicts a fixed set of points in each image.
name: keypoints
pairs: null  # The pairs of left and right points that a flip swaps, as [[a,b],[c,d]].
reference: null  # Errors are divided by the distance between these two points.
threshold: 0.05
# By default, frame and units are inferred from the points.
# Set upright if the points were marked on the image after its EXIF rotation, and stored if before.
frame: null
# Set pixels if the points are in pixels, and shares if they are fractions of the width and height.
units: null
# A point is missing if its x and y both equal one of these values. The default is [0,-1].
missing: null
