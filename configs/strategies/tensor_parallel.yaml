# Pairs of ranks split each layer's matrices, and fsdp shards those halves over the pairs. Keep a pair within a machine.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/tensor_parallel.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.FSDP2Strategy
    init_args:
      tensor_parallel: 2
