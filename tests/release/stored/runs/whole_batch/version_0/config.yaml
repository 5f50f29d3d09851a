# lightning.pytorch==2.6.6
seed_everything: 5
name: whole_batch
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
      whole_batch: true
      check_division: true
  devices: '2'
  num_nodes: 1
  precision: null
  logger: null
  callbacks: null
  fast_dev_run: false
  max_epochs: 3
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
  class_path: lightning_app.tasks.Classifier
  init_args:
    model:
      class_path: lightning_app.models.MLP
      init_args:
        sizes:
        - 5
        - 7
        - 4
        - 2
    label_smoothing: 0.0
    optimizer:
      class_path: torch.optim.SGD
      init_args:
        lr: 0.2
        momentum: 0.9
        dampening: 0.0
        weight_decay: 0.0
        nesterov: false
        maximize: false
        foreach: null
        differentiable: false
        fused: null
    scheduler:
      class_path: lightning_app.schedules.WarmupCosine
      init_args:
        warmup: 0.3
        total: null
        floor: 0.0
    scheduler_interval: step
    pretrained: null
    allow_partial: false
    freeze: null
data:
  class_path: lightning_app.data.SyntheticDataModule
  init_args:
    rows: 22
    features: 5
    distribution: uniform
    seed: 0
    batch_size: 6
    shuffle: true
