# A fixed set of points in each picture.
name: keypoints
pairs: null  # the left and right points that a flip swaps, as [[a,b],[c,d]]
reference: null  # the two points whose distance normalizes errors
threshold: 0.05
# By default these are found from the points.
frame: null  # stored, or upright if they were marked after the EXIF rotation
units: null  # pixels, or shares of the sides
missing: null  # the values that mark a missing point when x and y both have them: [0,-1]
