# lightning-app fit --config configs/synthetic_ddp.yaml
#
# What DDP does, on two linear layers and 32 random samples. After each epoch, expect each rank to list its own 16,
# and the ranks' weights to be equal. The labels are random, so the loss stays near ln 2 = 0.69.
name: synthetic_ddp
seed_everything: 0
trainer:
  accelerator: auto
  devices: 2
  max_epochs: 3
  log_every_n_steps: 1
  # The one mixed precision that both CPUs and GPUs have. To compare layouts to many digits, use 32-true.
  precision: bf16-mixed
  callbacks:
    - class_path: lightning_app.callbacks.ShowReplicas
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: Loss/val, filename: "best-{epoch}"}
model:
  class_path: lightning_app.tasks.Classifier # With one logit, its loss is binary cross-entropy.
  init_args:
    model:
      class_path: lightning_app.models.TwoLinear
      init_args: {features: 32, width: 32}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 0.001}
data:
  class_path: lightning_app.data.SyntheticDataModule
  init_args:
    rows: 32
    features: 32 # as the model's
    distribution: uniform
    batch_size: 32
