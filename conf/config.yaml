# Every key and its default is in schema.py; `python train.py --help` lists them.
defaults:
  - schema
  - model: tiny
  - optim: pretrain
  - _self_
