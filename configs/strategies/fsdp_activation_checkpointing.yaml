# Each unit's activations are computed again in the backward pass instead of being kept.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/fsdp_activation_checkpointing.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.FSDP2Strategy
    init_args:
      activation_checkpointing: true
