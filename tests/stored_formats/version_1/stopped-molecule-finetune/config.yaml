method:
  name: finetune
  hidden_widths: []
  error: absolute
  task: regression
  names: [size]
  mean: [11.54166667]
  spread: [3.272093706]
fit_to_data: true
init: export-gin
gentle: true
keep: last
teacher: null
subset: null
data: {target: null}
batch_size: 8
epochs: null
steps: 4
duration: null
seed: 0
precision: fp32
views:
  global:
    count: 1
    scale: [1.0, 1.0]
    mask_atoms: 0.0
    drop_bonds: 0.0
optimizer:
  name: muon
  lr: 0.01
  lr_batch_size: 256
  lr_scaling: sqrt
  final_lr: 0.0
  warmup: 0.1
  weight_decay: 0.05
  final_weight_decay: null
  betas: [0.9, 0.999]
  momentum: 0.9
  clip: null
  backbone_lr: 0.1
  layer_decay: 0.9
  heads_first: 0.1
runtime: {log_every: 20, checkpoint_every: 300.0, evaluations: 10, micro_batch: null, activation_checkpointing: false, compile: null,
  workers: null, stall_timeout: 600.0, stop_on_collapse: false, report: false, wandb: null}
samples: molecules
backbone: {name: gin, width: 8, depth: 2, pooling: sum+max, virtual_node: true, structure: shortest-path, heads: 4, walk_steps: 16,
  attention_dropout: 0.0}
run:
  format_version: 1
  id: a7ebbc5c3272
  versions: {sslkit: 0.1.0, torch: 2.16.0+cu132}
  data: {location: molecules.csv, samples: 96, tiles_per_image: 1, fingerprint: fe47fbe2b63b4c30, path: /data/v1/molecules.csv}
