# I-JEPA scaled down to CIFAR-10, which the paper does not cover: ViT-Tiny on an 8 x 8 grid of 4 px patches.
method:
  name: ijepa
  decoder_width: 96
  decoder_depth: 4
  decoder_heads: 3
fit_to_data: false
backbone:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, global_pool: avg, fc_norm: false}
image_size: 32
batch_size: 512
epochs: 400
views:
  global: {scale: [0.6, 1.0], flip: 0.5}
optimizer:
  name: adamw
  lr: 7e-4
  final_lr: 1e-6
  weight_decay: 0.04
  final_weight_decay: 0.4
