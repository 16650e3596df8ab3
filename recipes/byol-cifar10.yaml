# BYOL on CIFAR-10, after solo-learn's settings. Those run for 1,000 epochs, and clip LARS's ratio.
method:
  name: byol
  teacher_momentum: 0.99
fit_to_data: false
backbone: {name: resnet18, cifar_stem: true}
image_size: 32
batch_size: 256
epochs: 200
views:
  global: {blur: 0}
optimizer:
  name: lars
  lr: 1.0
  lr_scaling: linear
  trust: 0.02
  warmup: 0.05
  weight_decay: 1e-5
