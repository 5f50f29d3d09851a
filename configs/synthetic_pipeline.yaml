# lightning-app fit --config configs/synthetic_pipeline.yaml
#
# What a pipeline does, on four linear layers and 16 random samples. Expect emb and layers.0 on the first rank, and
# layers.1 and lm on the second. The labels are random, so the loss stays near ln 2 = 0.69.
name: synthetic_pipeline
seed_everything: 0
trainer:
  accelerator: auto
  devices: 2
  max_epochs: 3
  log_every_n_steps: 1
  strategy:
    class_path: lightning_app.strategies.PipelineStrategy
    init_args:
      split_at: [layers.1]
  callbacks:
    - class_path: lightning_app.callbacks.ShowShards
model:
  class_path: lightning_app.tasks.Classifier # With one logit, its loss is binary cross-entropy.
  init_args:
    model:
      class_path: lightning_app.models.StackedLinear
      init_args: {features: 16, width: 32, depth: 2}
    optimizer:
      class_path: torch.optim.Adam
      init_args: {lr: 0.001}
data:
  class_path: lightning_app.data.SyntheticDataModule
  init_args:
    rows: 16
    features: 16
    batch_size: 16
