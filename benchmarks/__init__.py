"""Every figure in the docs. Run ``python -m benchmarks --help`` in the checkout.

A benchmark is a module of this package with ``run(options)``, which prints Markdown. The first line of its docstring is
its help. It may have ``add_options(group)`` for options of its own, and ``REPEATS`` for its default number of rounds.
The programs that it measures are in ``contenders/``.
"""
