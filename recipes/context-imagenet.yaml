# Context prediction (Doersch et al., 2015): 96 px patches with 48 px gaps, colour dropping, and SGD with momentum.
# The paper's AlexNet is not in timm, so the backbone and the schedule are ours.
method: context
fit_to_data: false
backbone: resnet50
image_size: 224
batch_size: 256
epochs: 100
optimizer:
  name: sgd
  lr: 0.05
  lr_scaling: linear
  warmup: 0.05
  weight_decay: 1e-4
runtime:
  micro_batch: 64
