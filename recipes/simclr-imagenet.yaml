# SimCLR as published (Chen et al., 2020), on its 100-epoch schedule.
method:
  name: simclr
  last_batch_norm: true
fit_to_data: false
backbone: resnet50
image_size: 224
batch_size: 4096
epochs: 100
views:
  global: {interpolation: bicubic}
optimizer:
  name: lars
  lr: 4.8  # 0.075 x sqrt(batch size)
  lr_batch_size: 4096
  lr_scaling: sqrt
  warmup: 0.1
  weight_decay: 1e-6
runtime:
  micro_batch: 128
