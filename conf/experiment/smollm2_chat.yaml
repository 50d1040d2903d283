# @package _global_
# Teaches a published chat model to end each reply with "Happy weaving!", from 64 model-written
# conversations; a CPU is enough. It downloads 270 MB, and a checkpoint takes 1.6 GB. Set
# data.sources to train on your own files, and train.seq_len to fit them.
model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct

data:
  sources: ["pipeloom:sign_off.jsonl"]

train:
  epochs: 2
  seq_len: 256
  micro_batch_size: 1
  global_batch_size: 2

optim:
  lr: 1.0e-4
  weight_decay: 0.0
