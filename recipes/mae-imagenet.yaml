# MAE as published (He et al., 2022), on its 800-epoch schedule. The decoder and views are the method's defaults.
method: mae
fit_to_data: false
backbone: vit_base_patch16_224
image_size: 224
batch_size: 4096
epochs: 800
views:
  global: {interpolation: bicubic}
optimizer:
  name: adamw
  lr: 1.5e-4
  lr_scaling: linear
  betas: [0.9, 0.95]
  warmup: 0.05
  weight_decay: 0.05
runtime:
  micro_batch: 128
