"""Where a weight is: on every replica, in shards, on one stage, or on disk while the model is built."""
