# Jigsaw puzzles (Noroozi and Favaro, 2016): nine 64 px patches from 75 px cells, in one of 1,000 orders.
# The paper's AlexNet is not in timm, so the backbone and the schedule are ours.
method: jigsaw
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
