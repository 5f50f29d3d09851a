# All forward passes, then all backward passes. It keeps every microbatch's activations at once.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/pipeline_gpipe.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.PipelineStrategy
    init_args:
      schedule: gpipe
