"""Global batches: each rank's share of one, and the random state that goes with it."""
