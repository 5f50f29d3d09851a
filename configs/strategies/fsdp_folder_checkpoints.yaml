# Each checkpoint is a folder to which every rank writes its shard, so no rank gathers the whole model.
# lightning-app fit --config configs/digits.yaml --config configs/strategies/fsdp_folder_checkpoints.yaml
trainer:
  strategy:
    class_path: lightning_app.strategies.FSDP2Strategy
    init_args:
      sharded_checkpoints: true
