"""Starting, supervising and ending the ranks of a run. Importing this package does not import torch."""
