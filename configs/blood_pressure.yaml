# Blood pressure from 7 s windows of PPG, on your own recordings.
#
#   lightning-app fit --config configs/blood_pressure.yaml --data.data_dir RECORDINGS
#   lightning-app test --ckpt_path last
#
# The test writes report.html, whose verdict says whether the model beats predicting the mean. A batch of 1024 suits
# tens of thousands of windows or more; with fewer, lower --data.batch_size so that an epoch still has many steps.
name: blood_pressure
seed_everything: 0

trainer:
  max_epochs: 100
  callbacks:
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: Loss/val_sbp
        filename: best_sbp-epoch={epoch}-val_sbp={Loss/val_sbp:.2f}-val_dbp={Loss/val_dbp:.2f}
        auto_insert_metric_name: false # The slash in a metric's name would make a folder.
    - class_path: lightning.pytorch.callbacks.ModelCheckpoint
      init_args:
        monitor: Loss/val_dbp
        filename: best_dbp-epoch={epoch}-val_sbp={Loss/val_sbp:.2f}-val_dbp={Loss/val_dbp:.2f}
        auto_insert_metric_name: false

model:
  class_path: lightning_app.tasks.BloodPressureRegressor
  init_args:
    # The defaults: a convolution of stride 8, which leaves the two LSTMs 110 of the 875 steps.
    model:
      class_path: lightning_app.models.BloodPressureLSTM
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 5.0e-4
    scheduler:
      class_path: lightning_app.schedules.WarmupCosine
      init_args:
        warmup: 10
        floor: 1.0e-6
    scheduler_interval: epoch

data:
  class_path: lightning_app.data.BloodPressureDataModule
  init_args:
    val_split: 0.2
    batch_size: 1024
