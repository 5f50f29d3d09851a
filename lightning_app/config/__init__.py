"""Reading settings that may come from anyone: which classes they may name, and how large they may be."""
