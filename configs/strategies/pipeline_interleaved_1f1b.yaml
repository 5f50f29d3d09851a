# Two stages on each rank, which halves the idle time and sends more messages.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/pipeline_interleaved_1f1b.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.PipelineStrategy
    init_args:
      schedule: interleaved_1f1b
      whole_batch: false # The step runs once for each microbatch, so its loss must be a mean over samples.
