"""Time that the tests need not spend."""

from functools import cache


def remember_entry_points():
    """Each new Trainer would read the metadata of every installed package, to look for callbacks."""
    from lightning.fabric.utilities import registry

    registry.entry_points = cache(registry.entry_points)
