# Small steps, for weights that are trained already.
lr: 2.0e-5
weight_decay: 0.0
betas: [0.9, 0.999]
