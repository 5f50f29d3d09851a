"""Deciding where a model is cut and which submodules are sharded together."""
