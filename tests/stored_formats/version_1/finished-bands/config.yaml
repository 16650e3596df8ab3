method: {name: mae, mask_ratio: 0.6, decoder_width: 16, decoder_depth: 1, decoder_heads: 2, normalise_targets: true}
fit_to_data: true
init: null
gentle: false
keep: last
teacher: null
subset: null
data:
  axes: null
  projection: null
  alpha_is_data: false
  channel_pattern: null
  channels: []
  tile: null
  target: null
  scaling: auto
  blank: 0.03
batch_size: 8
epochs: null
steps: 4
duration: null
seed: 0
precision: fp32
views:
  global:
    count: 1
    size: 1.0
    scale: [0.8, 1.0]
    ratio: [0.9, 1.1]
    flip: [0.5]
    turn: [1.0]
    jitter: [0.0]
    brightness: 0.4
    contrast: 0.4
    saturation: 0.0
    hue: 0.0
    grey: [0.0]
    blur: [0.0]
    blur_sigma: [0.1, 2.0]
    solarize: [0.0]
    gain: 0.0
    noise: 0.0
optimizer:
  name: adamw
  lr: 0.001
  lr_batch_size: 256
  lr_scaling: sqrt
  final_lr: 0.0
  warmup: 0.1
  weight_decay: 0.05
  final_weight_decay: null
  betas: [0.9, 0.95]
  momentum: 0.9
  clip: null
  backbone_lr: 1.0
  layer_decay: 1.0
  heads_first: 0.0
runtime: {log_every: 20, checkpoint_every: 300.0, evaluations: 10, micro_batch: null, activation_checkpointing: false, compile: null,
  workers: 0, stall_timeout: 600.0, stop_on_collapse: true, report: false, wandb: null}
preset: microscopy
backbone:
  name: vit_tiny_patch16_224
  args: {patch_size: 4, embed_dim: 8, depth: 1, num_heads: 2, drop_path_rate: 0.3}
  cifar_stem: false
  live_residuals: true
frozen_batchnorm: false
image_size: 16
resident: true
resolution_ramp: 1.0
run:
  format_version: 1
  id: eebc0cfae483
  versions: {sslkit: 0.1.0, torch: 2.16.0+cu132}
  data: {location: bands, samples: 8, tiles_per_image: 1, fingerprint: 328de5cac7f3d299, path: /data/v1/bands}
  preprocessing:
    mean: [0.49928, 0.49943, 0.49715, 0.49947]
    std: [0.38534, 0.2942, 0.29508, 0.38581]
    levels:
      scaling: dataset
      kind: integer
      low: [105.4094, 933.2047, 933.0, 100.4094]
      high: [3399.0, 2565.7952999999998, 2565.7952999999998, 3398.7952999999998]
    tile: null
    reading:
      axes: null
      projection: null
      alpha_is_data: false
      channel_pattern: null
      channels: []
    size: 16
    crop_pct: 1.0
    crop_mode: center
    interpolation: bicubic
