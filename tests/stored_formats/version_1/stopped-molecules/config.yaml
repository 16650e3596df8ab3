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
data: {target: null}
batch_size: 8
epochs: null
steps: 4
duration: null
seed: 0
precision: fp32
views:
  global:
    count: 2
    scale: [0.7, 1.0]
    mask_atoms: 0.1
    drop_bonds: 0.05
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
  backbone_lr: 1.0
  layer_decay: 1.0
  heads_first: 0.0
runtime: {log_every: 20, checkpoint_every: 300.0, evaluations: 10, micro_batch: null, activation_checkpointing: false, compile: null,
  workers: null, stall_timeout: 600.0, stop_on_collapse: true, report: false, wandb: null}
samples: molecules
backbone: {name: gin, width: 8, depth: 2, pooling: sum+max, virtual_node: true, structure: shortest-path, heads: 4, walk_steps: 16,
  attention_dropout: 0.0}
run:
  format_version: 1
  id: 0cdee5d458da
  versions: {sslkit: 0.1.0, torch: 2.16.0+cu132}
  data: {location: molecules.csv, samples: 120, tiles_per_image: 1, fingerprint: 79df39cd1e7fa2da, path: /data/v1/molecules.csv}
