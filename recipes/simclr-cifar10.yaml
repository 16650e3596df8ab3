# SimCLR's CIFAR-10 settings (Chen et al., 2020), on the ResNet-18 and the 200 epochs that toolkits compare on.
method:
  name: simclr
  temperature: 0.5
  hidden_widths: [512]
fit_to_data: false
backbone: {name: resnet18, cifar_stem: true}
image_size: 32
batch_size: 512
epochs: 200
views:
  global: {brightness: 0.4, contrast: 0.4, saturation: 0.4, hue: 0.1, blur: 0}
optimizer:
  name: lars
  lr: 1.2  # 0.075 x sqrt(batch size)
  lr_scaling: sqrt
  weight_decay: 1e-6
