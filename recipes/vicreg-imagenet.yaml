# VICReg as published (Bardes et al., 2022), on its 100-epoch schedule.
# It departs in that the head's BatchNorm takes its statistics over both views together.
method: vicreg
fit_to_data: false
backbone: resnet50
image_size: 224
batch_size: 2048
epochs: 100
views:
  global: {interpolation: bicubic}
optimizer:
  name: lars
  lr: 0.2
  lr_scaling: linear
  final_lr: 0.0016
  warmup: 0.1
  weight_decay: 1e-6
runtime:
  micro_batch: 128
