# LeJEPA's Imagenette settings, scaled down to CIFAR-10, which the paper does not cover.
method:
  name: lejepa
  sigreg_weight: 0.02
  directions: 256
  embedding_width: 16
fit_to_data: false
backbone: {name: resnet18, cifar_stem: true}
image_size: 32
batch_size: 256
epochs: 200
views:
  global: {count: 4, scale: [0.08, 1.0], blur: 0}
  local: {count: 0}
optimizer:
  name: adamw
  lr: 2e-3
  warmup: 0.01
  weight_decay: 0.05
