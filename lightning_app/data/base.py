"""What our data modules share."""

from lightning.pytorch import LightningDataModule


class OptionalValidation(LightningDataModule):
    """A data module whose validation split may be empty."""

    _val_limit: int | float | None = None

    def skip_validation(self) -> None:
        """For this fit. Lightning warns of an empty validation loader and of a missing one, but not of a limit of 0."""
        if self.trainer is not None:
            self._val_limit, self.trainer.limit_val_batches = self.trainer.limit_val_batches, 0

    def teardown(self, stage: str) -> None:
        if self.trainer is not None and self._val_limit is not None:
            self.trainer.limit_val_batches, self._val_limit = self._val_limit, None
