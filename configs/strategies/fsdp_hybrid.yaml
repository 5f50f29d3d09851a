# Shard within groups and replicate across them. On a cluster, make shard_size the GPUs of one machine.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/fsdp_hybrid.yaml
trainer:
  devices: 4
  strategy:
    class_path: lightning_app.strategies.FSDP2Strategy
    init_args:
      shard_size: 2
