"""Applying a plan to the user's module, and taking it back."""
