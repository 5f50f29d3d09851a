"""Stepping any optimizer on a split model as it would step in one process."""
