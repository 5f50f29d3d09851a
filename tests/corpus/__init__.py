"""Ordinary LightningModules, written with no thought of devices, each compared with a stock one-process Trainer.

To add one, subclass ``case.Case`` in the file of its kind. It must then match under all three strategies, unless
``case.expect`` names one that refuses it.
"""
