# Weights stay gathered from the forward to the backward pass: one gather fewer, but the whole model in memory.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/fsdp_no_reshard.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.FSDP2Strategy
    init_args:
      reshard_after_forward: false
