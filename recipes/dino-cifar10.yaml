# DINO scaled down to CIFAR-10, which the paper does not cover.
method:
  name: dino
  prototypes: 4096
  teacher_momentum: 0.99
  freeze_prototypes: 0.005
fit_to_data: false
backbone: {name: resnet18, cifar_stem: true}
image_size: 32
batch_size: 512
epochs: 200
views:
  global: {blur: 0}
  local: {count: 4, size: 0.5, scale: [0.1, 0.4], blur: 0}
optimizer:
  name: adamw
  lr: 5e-4
  lr_scaling: linear
  final_lr: 1e-6
  weight_decay: 0.04
  final_weight_decay: 0.4
  clip: 3
