# Jigsaw puzzles scaled down to CIFAR-10, which the paper does not cover: nine 12 px patches from a 48 px view.
method:
  name: jigsaw
  permutations: 100
  puzzles: 8
  patch_width: 128
  patch_share: 0.75
  hidden_widths: [512]
fit_to_data: false
backbone: {name: resnet18, cifar_stem: true}
image_size: 32
batch_size: 256
epochs: 200
views:
  global: {size: 1.5, scale: [0.6, 1.0], flip: 0.5}
optimizer:
  name: adamw
  lr: 1e-3
  warmup: 0.05
  weight_decay: 0.05
