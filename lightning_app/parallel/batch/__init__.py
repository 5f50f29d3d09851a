"""Which samples of a batch a rank has: in loading, in the calls of a network, and in their outputs."""
