# lightning-app fit --config configs/digits.yaml
# lightning-app test --name digits --ckpt_path last
#
# LeNet-5 on the 1,797 handwritten digits that come with scikit-learn, on two processes and with no download.
# Expect a few seconds of training, and about 98% on the 359 test images.
name: digits
seed_everything: 0
trainer:
  accelerator: auto
  devices: 2
  max_epochs: 10
  log_every_n_steps: 10
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args: {monitor: Loss/val, filename: "best-{epoch}"}
model:
  class_path: lightning_app.tasks.Classifier
  init_args:
    model:
      class_path: lightning_app.models.LeNet5
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 0.01}
    scheduler:
      class_path: lightning_app.schedules.WarmupCosine
      init_args: {warmup: 0.2}
    scheduler_interval: step
    label_smoothing: 0.1
data:
  class_path: lightning_app.data.DigitsDataModule
  init_args:
    batch_size: 64
