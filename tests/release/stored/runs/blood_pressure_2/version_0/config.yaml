# lightning.pytorch==2.6.6
seed_everything: 5
name: blood_pressure_2
ckpt_path: null
last_checkpoint:
  every_n_steps: null
  every_n_minutes: null
trainer:
  accelerator: cpu
  strategy:
    class_path: lightning_app.strategies.DDPStrategy
    init_args:
      find_unused_parameters: false
      sharded_checkpoints: false
      timeout: 1800.0
      compile: false
      whole_batch: false
      check_division: true
  devices: '1'
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 2
  min_epochs: null
  max_steps: -1
  min_steps: null
  max_time: null
  limit_train_batches: null
  limit_val_batches: null
  limit_test_batches: null
  limit_predict_batches: null
  overfit_batches: 0.0
  val_check_interval: null
  check_val_every_n_epoch: 1
  num_sanity_val_steps: null
  log_every_n_steps: 1
  enable_checkpointing: null
  enable_progress_bar: null
  enable_model_summary: false
  accumulate_grad_batches: 1
  gradient_clip_val: null
  gradient_clip_algorithm: null
  deterministic: null
  benchmark: null
  inference_mode: true
  use_distributed_sampler: true
  profiler: null
  detect_anomaly: false
  barebones: false
  plugins: null
  sync_batchnorm: false
  reload_dataloaders_every_n_epochs: 0
  default_root_dir: runs
  enable_autolog_hparams: true
  model_registry: null
model:
  class_path: lightning_app.tasks.BloodPressureRegressor
  init_args:
    model:
      class_path: lightning_app.models.BloodPressureLSTM
      init_args:
        channels: 1
        strides:
        - 8
        - 4
        width: 4
        hidden: 3
        layers: 1
        bidirectional: false
        pooling: mean
        dropout: 0.0
        centre:
        - 120.0
        - 70.0
        spread:
        - 20.0
        - 10.0
        beat_hidden: 0
    input_layout: channels_first
    optimizer:
      class_path: torch.optim.Adam
      init_args:
        lr: 0.01
        betas:
        - 0.9
        - 0.999
        eps: 1.0e-08
        weight_decay: 0.0
        amsgrad: false
        foreach: null
        maximize: false
        capturable: false
        differentiable: false
        fused: null
        decoupled_weight_decay: false
    scheduler: null
    scheduler_interval: epoch
    pretrained: null
    allow_partial: false
    freeze: null
data:
  class_path: lightning_app.data.BloodPressureDataModule
  init_args:
    data_dir: null
    data_type: null
    val_split: 0.2
    test_split: 0.2
    test_dir: null
    batch_size: 5
    format: null
    rate: null
    ppg_channel: null
    abp_channel: null
    labels: null
    window_seconds: null
    step_seconds: 35.0
    band:
    - 0.5
    - 8.0
    derivatives: 0
    crop_seconds: null
    cuff_seconds: 60.0
    prepare_tables: false
    split: subject
    folds: null
    fold: 0
    same_subject_ids: true
    shuffle_labels: false
    seed: null
    simulated: 5
    predict_rate: null
    predict_channel: null
    cache_dir: windows
    num_workers: 0
    polarity: auto
    check_pulse: true
    time_column: null
    sbp_column: null
    dbp_column: null
    subject_column: null
    record_column: null
    label_time_column: null
    test_rate: null
    test_channel: null
    test_abp_channel: null
    calibration: null
