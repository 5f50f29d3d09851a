"""The forward and backward pass of one step."""
