# SimCLR with the CIFAR-stem ResNet-18 in two minutes, start-up included. Untuned.
method: {name: simclr, temperature: 0.2, hidden_widths: [1024]}
fit_to_data: false
backbone: {name: resnet18, cifar_stem: true, live_residuals: true}
image_size: 32
batch_size: 1024
duration: 90s
views:
  global: {scale: [0.2, 1], brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, blur: 0}
optimizer: {name: muon, lr: 0.02, lr_scaling: none, weight_decay: 0.06, warmup: 0.05}
runtime: {compile: true, cuda_graphs: true}
