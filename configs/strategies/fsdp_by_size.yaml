# Each submodule of at least min_params parameters is gathered by itself. Smaller units: less memory, more messages.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/fsdp_by_size.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.FSDP2Strategy
    init_args:
      min_params: 10000
