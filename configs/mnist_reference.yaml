# lightning-app fit --config configs/mnist_reference.yaml
# lightning-app test --name mnist_reference --ckpt_path last
#
# The classic recipe, which the speed benchmark runs: LeNet-5 with constant Adam for 5 epochs on all 60,000 images.
# Expect 98.3 to 98.9% on the test images, depending on the seed.
# MNIST (11 MB) is downloaded into data/, unless --data.data_dir names a folder that has it.
name: mnist_reference
seed_everything: 0
trainer:
  accelerator: auto
  devices: 2
  max_epochs: 5
model:
  class_path: lightning_app.tasks.Classifier
  init_args:
    model:
      class_path: lightning_app.models.LeNet5
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 0.001}
data:
  class_path: lightning_app.data.MNISTDataModule
  init_args:
    batch_size: 128 # 64 for each of the two ranks
    val_split: 0.0
