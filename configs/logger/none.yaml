# Writes only metrics.csv.
{}
