# Follows one person's blood pressure, after training on a few hundred of that person's earlier windows.
#
#   lightning-app fit --config configs/blood_pressure_person.yaml --data.data_dir person.csv
#   lightning-app test --ckpt_path last
#
# An estimate is that person's calibration mean plus a change, which the network and the pulse's shape give together.
# The report says whether it beats the calibration mean alone.
name: blood_pressure_person
seed_everything: 0

trainer:
  devices: 1 # A step takes milliseconds, which a second process would only spend waiting.
  max_steps: 300 # Not epochs, of which fewer windows would need more. A folder of many people needs more steps.

model:
  class_path: lightning_app.tasks.BloodPressureRegressor
  init_args:
    model:
      class_path: lightning_app.models.BloodPressureLSTM
      init_args:
        channels: 2
        strides: [4, 2]
        width: 32
        hidden: 32
        layers: 1
        bidirectional: true
        dropout: 0.2
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 3.0e-3
        weight_decay: 0.05
    scheduler:
      class_path: lightning_app.schedules.WarmupCosine
      init_args:
        warmup: 0.1
    scheduler_interval: step

data:
  class_path: lightning_app.data.BloodPressureDataModule
  init_args:
    split: time
    derivatives: 1
    crop_seconds: 2 # Each epoch sees other beats of the few windows that there are.
    batch_size: 32
