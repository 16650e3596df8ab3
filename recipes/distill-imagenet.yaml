# Distils --teacher into a ResNet-50. The settings are ours. The teacher's targets take 8.3 kB of disk an image.
method:
  name: distill
  patch_grid: 7
  patch_width: 64
fit_to_data: false
backbone: resnet50
image_size: 224
batch_size: 1024
epochs: 100
optimizer:
  name: adamw
  lr: 1e-3
  warmup: 0.05
  weight_decay: 0.05
  clip: 1
runtime:
  micro_batch: 128
