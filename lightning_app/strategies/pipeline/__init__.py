"""Pipeline parallelism for unchanged LightningModules, on ``torch.distributed.pipelining``.

Nothing is compiled into a graph. Every stage runs the module's own step on each microbatch:

- the blocks of earlier stages do not run, but answer with what those stages sent, or with zeros if nothing needs it;
- the stage's own blocks run;
- the first block of a later stage ends the step.

The code between blocks, such as preparing inputs or adding a residual, is cheap and runs on every stage that reaches
it. ``tracing`` finds what each block needs, ``planning`` places the cuts, ``stage`` runs a step as above,
``scheduling`` hands the stages to torch, ``results`` shares what the last stage logged, and ``weights`` keeps
each parameter where it is used.
"""

from lightning_app.strategies.pipeline.strategy import PipelineStrategy

__all__ = ["PipelineStrategy"]
