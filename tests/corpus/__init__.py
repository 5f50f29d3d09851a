"""Ordinary LightningModules, written with no thought of devices, each compared with a stock one-process Trainer.

To add one, subclass ``case.Case`` in the file of its kind. It must then match under all three strategies, unless it
names a strategy in ``refused`` or ``announced``. With ``whole_batch`` it must match even where it is announced, and
where its refusal names that option.
"""
