# Predicts a fixed set of points in each image.
name: keypoints
# The pairs of points that swap roles when an image is flipped, such as the left and the right eye,
# as [[a,b],[c,d]]. Give each point by its name or its zero-based index.
pairs: null
# Two points, as [a,b]. The normalized error is the error divided by the distance between them. By
# default, the error is divided by the diagonal of the true points' bounding box instead.
reference: null
threshold: 0.05
# The image orientation that the coordinates refer to. Set this to `upright` if the points were
# marked on the image after its EXIF rotation. Set it to `stored` if they were marked before that
# rotation. By default, it is inferred from the points.
frame: null
# The units of the coordinates: `pixels` or `shares`. The value `shares` means fractions of the
# image's width and height. By default, the units are inferred from the points.
units: null
# A list of numbers that mark a point as missing, in data without visibility columns. The default
# list is [0,-1], which means that a point at (0, 0) or at (-1, -1) counts as missing.
missing: null
