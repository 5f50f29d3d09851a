# The gradients of the weights are put off, to fill the time in which a stage would wait.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/pipeline_zero_bubble.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.PipelineStrategy
    init_args:
      schedule: zero_bubble
      whole_batch: false # The step runs once for each microbatch, so its loss must be a mean over samples.
