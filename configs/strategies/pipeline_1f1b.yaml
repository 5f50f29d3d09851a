# Forward and backward passes alternate. It idles as long as GPipe, and keeps fewer activations.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/pipeline_1f1b.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.PipelineStrategy
    init_args:
      schedule: 1f1b
      whole_batch: false # The step runs once for each microbatch, so its loss must be a mean over samples.
