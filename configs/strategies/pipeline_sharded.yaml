# Two stages, each sharded over two replicas, so a rank holds a quarter of the model. On 8 devices it also replicates.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/pipeline_sharded.yaml
trainer:
  devices: 4
  strategy:
    class_path: lightning_app.strategies.PipelineStrategy
    init_args:
      stages: 2
      shard_size: 2
