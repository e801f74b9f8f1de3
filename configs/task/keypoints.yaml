# Predicts a fixed set of points in each image.
name: keypoints
# The pairs of left and right points that a flip swaps, as [[a,b],[c,d]]. Give each point by its
# name or its zero-based index.
pairs: null
reference: null  # Two points, as [a,b]. Errors are divided by the distance between these points.
threshold: 0.05
# Set `upright` if the points were marked on the image after its EXIF rotation. Set `stored` if they
# were marked before that rotation. By default, this is inferred from the points.
frame: null
# Set `pixels` if the coordinates are in pixels. Set `shares` if they are fractions of the image's
# width and height. By default, this is inferred from the points.
units: null
# A point is missing if its x and y both equal one of these values. The default is [0,-1].
missing: null
