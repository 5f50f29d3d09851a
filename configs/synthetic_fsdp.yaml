# lightning-app fit --config configs/synthetic_fsdp.yaml
# lightning-app test --name synthetic_fsdp --ckpt_path last
#
# What FSDP does, on an MLP of 577 parameters and 16 random samples. Expect each rank to hold about half of every weight.
# The checkpoint holds the whole model and optimizer, so test, in one fresh process, repeats the last Loss/val.
name: synthetic_fsdp
seed_everything: 42
trainer:
  accelerator: auto
  devices: 2
  max_epochs: 3
  log_every_n_steps: 1
  strategy:
    class_path: lightning_app.strategies.FSDP2Strategy
    init_args:
      min_params: 1 # Each layer is a unit, gathered only while it runs.
      cpu_offload: true
  callbacks:
    - class_path: lightning_app.callbacks.ShowShards
model:
  class_path: lightning_app.tasks.Classifier
  init_args:
    model:
      class_path: lightning_app.models.MLP
      init_args: {sizes: [16, 32, 1]}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 0.0001}
data:
  class_path: lightning_app.data.SyntheticDataModule
  init_args:
    rows: 16
    features: 16
    distribution: normal
    batch_size: 16
    shuffle: false
