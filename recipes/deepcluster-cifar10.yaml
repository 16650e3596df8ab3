# DeepCluster v2 scaled down to CIFAR-10, which the paper does not cover.
method:
  name: deepcluster
  centroids: 512
  hidden_widths: [512]
fit_to_data: false
backbone: {name: resnet18, cifar_stem: true}
image_size: 32
batch_size: 512
epochs: 200
views:
  global: {brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, blur: 0}
  local: {count: 4, size: 0.5, scale: [0.08, 0.25], brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, blur: 0}
optimizer:
  name: lars
  lr: 0.6
  lr_scaling: linear
  final_lr: 0.0006
  warmup: 0.05
  weight_decay: 1e-6
