# lightning-app fit --config configs/mnist.yaml
# lightning-app test --name mnist --ckpt_path last
#
# LeNet-5 on MNIST with a tuned recipe. Expect about 99.4% on the 10,000 test images after 3 epochs.
# MNIST (11 MB) is downloaded into data/, unless --data.data_dir names a folder that has it.
name: mnist
seed_everything: 0
trainer:
  accelerator: auto
  devices: 2
  max_epochs: 3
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
      init_args: {lr: 0.02, betas: [0.9, 0.99], weight_decay: 0.1}
    scheduler:
      class_path: lightning_app.schedules.WarmupCosine
      init_args: {warmup: 0.25} # of all steps; so high a learning rate needs a long warm-up
    scheduler_interval: step
    label_smoothing: 0.1
data:
  class_path: lightning_app.data.MNISTDataModule
  init_args:
    batch_size: 128
    val_split: 0.04 # 2,400 images, which leaves 450 full batches
    shift: 2
