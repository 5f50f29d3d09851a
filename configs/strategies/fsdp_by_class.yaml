# Each layer of these classes is gathered by itself. For a transformer, name the class of its blocks.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/fsdp_by_class.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.FSDP2Strategy
    init_args:
      layer_classes: [Linear]
