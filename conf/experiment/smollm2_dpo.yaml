# @package _global_
# Teaches a published chat model to answer in one sentence, by DPO on 48 model-written pairs; a CPU
# is enough. It downloads 270 MB. So few pairs need a far higher rate than the default.
model:
  init_from: HuggingFaceTB/SmolLM2-135M-Instruct

# The default loss only makes the long replies less likely. This one raises the short ones too, so
# that the model learns where to stop.
objective:
  loss: apo_zero

data:
  sources: ["pipeloom:short_replies.jsonl"]

train:
  epochs: 1
  seq_len: 256
  micro_batch_size: 1
  global_batch_size: 2

optim:
  lr: 1.0e-4
