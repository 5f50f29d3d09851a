"""Tensor parallelism for an unchanged model: Megatron's split of its matrices, read from its data flow."""
