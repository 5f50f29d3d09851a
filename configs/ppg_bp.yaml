# Blood pressure from 2.1 s of PPG, and nothing else, on the PPG-BP database (Liang, Chen, Liu and Elgendi, 2018).
#
#   lightning-app crossval --config configs/ppg_bp.yaml --data.data_dir PPG_BP_FOLDER
#
# Expect a few minutes, and errors of about 77% (SBP) and 88% (DBP) of those of predicting the mean.
name: ppg_bp
seed_everything: 0

trainer:
  devices: 1 # A step takes milliseconds, which a second process would only spend waiting.
  max_epochs: 100

model:
  class_path: lightning_app.tasks.BloodPressureRegressor
  init_args:
    model:
      class_path: lightning_app.models.BloodPressureLSTM
      init_args:
        channels: 3
        strides: [2, 2, 2]
        width: 32
        hidden: 32
        layers: 1
        bidirectional: true
        dropout: 0.5
        beat_hidden: 64 # A second network, on the mean beat. The two estimates are averaged.
    optimizer:
      class_path: torch.optim.AdamW
      init_args:
        lr: 1.0e-3
        weight_decay: 0.05
    scheduler:
      class_path: lightning_app.schedules.WarmupCosine
      init_args:
        warmup: 0.1
    scheduler_interval: step

data:
  class_path: lightning_app.data.BloodPressureDataModule
  init_args:
    band: [0.5, 12.0]
    derivatives: 2
    crop_seconds: 1.4
    batch_size: 32
    # Validation chooses nothing here, and only gives the estimates' intervals. So fit holds out 0.2 of the subjects,
    # and crossval, which has the other folds' errors, none.
    val_split: null
