# The whole blood-pressure path on a simulated cohort, in under a minute and with no data to download.
#
#   lightning-app fit --config configs/blood_pressure_simulated.yaml
#   lightning-app test --ckpt_path last
#
# The model beats its baselines here because the simulator writes pressure into the pulse's shape. That says nothing
# about real people.
name: blood_pressure_simulated
seed_everything: 0

trainer:
  max_epochs: 5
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
    model:
      class_path: lightning_app.models.BloodPressureLSTM
      init_args:
        strides: [4, 4]
        width: 16
        hidden: 16
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 5.0e-3
    scheduler:
      class_path: lightning_app.schedules.WarmupCosine
      init_args:
        warmup: 0.1
    scheduler_interval: step

data:
  class_path: lightning_app.data.BloodPressureDataModule
  init_args:
    simulated: 200 # subjects
    batch_size: 32
