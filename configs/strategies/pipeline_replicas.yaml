# Two copies of a two-stage pipeline, each with half of every batch.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/pipeline_replicas.yaml
trainer:
  devices: 4
  strategy:
    class_path: lightning_app.strategies.PipelineStrategy
    init_args:
      stages: 2
