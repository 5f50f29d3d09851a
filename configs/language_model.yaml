# Fine-tunes SmolLM2-135M on your text. It needs the extra `text`, and downloads the model (270 MB).
#
#   lightning-app validate --config configs/language_model.yaml --data.data_dir TEXT
#   lightning-app fit --config configs/language_model.yaml --data.data_dir TEXT --trainer.max_steps 20
#
# The first command gives the perplexity before training. 20 steps take a few minutes on two CPU cores; without that
# option the run trains on all of the text. On GPUs, raise --data.sequence_length and --data.batch_size.
name: language_model
seed_everything: 0

trainer:
  accelerator: auto
  devices: 2
  max_epochs: 1
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  log_every_n_steps: 1

model:
  class_path: lightning_app.tasks.LanguageModel
  init_args:
    model: HuggingFaceTB/SmolLM2-135M
    lora_rank: 0 # The whole model is trained. For LoRA, try 8 with a learning rate of 1.0e-3.
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-4}
    scheduler:
      class_path: lightning_app.schedules.WarmupCosine
      init_args: {warmup: 0.1}

data:
  class_path: lightning_app.data.TextDataModule
  init_args:
    sequence_length: 64
    batch_size: 8
    val_split: 0.02
