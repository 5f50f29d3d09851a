"""Proof, on your own model and data, that a layout trains as one plain process does."""

from lightning_app.verification.running import verify

__all__ = ["verify"]
