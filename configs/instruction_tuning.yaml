# Tunes SmolLM2-135M-Instruct on your conversations. It needs the extra `text`, and downloads the model (270 MB).
#
#   lightning-app fit --config configs/instruction_tuning.yaml --data.data_dir CONVERSATIONS
#   lightning-app export --name instruction_tuning --ckpt_path best --output tuned
#
# A row has messages, or prompt and completion, or Alpaca's instruction, input and output. The sizes suit two CPU cores:
# on GPUs, raise --data.sequence_length and --data.batch_size.
name: instruction_tuning
seed_everything: 0

trainer:
  accelerator: auto
  devices: 2
  max_epochs: 1
  gradient_clip_val: 1.0
  num_sanity_val_steps: 0
  log_every_n_steps: 1
  callbacks:
    - class_path: ModelCheckpoint
      init_args: {monitor: Loss/val, filename: best}

model:
  class_path: lightning_app.tasks.LanguageModel
  init_args:
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    lora_rank: 0 # The whole model is trained. For LoRA, try 8 with a learning rate of 1.0e-3.
    optimizer:
      class_path: torch.optim.AdamW
      init_args: {lr: 1.0e-4}
    scheduler:
      class_path: lightning_app.schedules.WarmupCosine
      init_args: {warmup: 0.1}
    prompts: [What is the capital of France?]

data:
  class_path: lightning_app.data.TextDataModule
  init_args:
    sequence_length: 512
    batch_size: 2
    val_split: 0.02
