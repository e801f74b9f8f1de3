# No extra logger. The metrics are still written to metrics.csv.
{}
