# MAE scaled down to CIFAR-10, which the paper does not cover: ViT-Tiny on an 8 x 8 grid of 4 px patches.
method:
  name: mae
  decoder_width: 192
  decoder_depth: 4
  decoder_heads: 3
fit_to_data: false
backbone:
  name: vit_tiny_patch16_224
  args: {patch_size: 4}
image_size: 32
batch_size: 512
epochs: 400
views:
  global: {scale: [0.6, 1.0]}
optimizer:
  name: adamw
  lr: 5e-4
  lr_scaling: linear
  betas: [0.9, 0.95]
  warmup: 0.05
  weight_decay: 0.05
