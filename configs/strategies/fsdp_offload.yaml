# Shards, gradients and optimizer state stay in host memory. It saves GPU memory and costs time.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/fsdp_offload.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.FSDP2Strategy
    init_args:
      cpu_offload: true
