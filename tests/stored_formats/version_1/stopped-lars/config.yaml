method:
  name: simclr
  temperature: 0.2
  hidden_widths: [16]
  embedding_width: 8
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
    count: 2
    size: 1.0
    scale: [0.3, 1.0]
    ratio: [0.75, 1.3333333333333333]
    flip: [0.5]
    turn: [0.0]
    jitter: [0.8]
    brightness: 0.4
    contrast: 0.4
    saturation: 0.4
    hue: 0.1
    grey: [0.2]
    blur: [0.0]
    blur_sigma: [0.1, 2.0]
    solarize: [0.0]
    gain: 0.0
    noise: 0.0
optimizer:
  name: lars
  lr: 0.001
  lr_batch_size: 256
  lr_scaling: sqrt
  final_lr: 0.0
  warmup: 0.1
  weight_decay: 0.05
  final_weight_decay: null
  betas: [0.9, 0.999]
  momentum: 0.9
  clip: null
  backbone_lr: 1.0
  layer_decay: 1.0
  heads_first: 0.0
runtime: {log_every: 20, checkpoint_every: 300.0, evaluations: 10, micro_batch: null, activation_checkpointing: false, compile: null,
  workers: 0, stall_timeout: 600.0, stop_on_collapse: true, report: false, wandb: null}
preset: photo
backbone:
  name: resnet10t
  args:
    output_stride: 8
    channels: [4, 4, 4, 4]
    stem_width: 8
  cifar_stem: false
  live_residuals: true
frozen_batchnorm: false
image_size: 16
resident: true
resolution_ramp: 1.0
run:
  format_version: 1
  id: 9f40200f4553
  versions: {sslkit: 0.1.0, torch: 2.16.0+cu132}
  data: {location: images, samples: 16, tiles_per_image: 1, fingerprint: b883fa27d554b713, path: /data/v1/images}
  preprocessing:
    mean: [0.49946, 0.49837, 0.49548]
    std: [0.18214, 0.19789, 0.18416]
    levels: null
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
  batchnorm:
  - {from_step: 0, samples: 8}
