# The papers' kNN and linear protocols on ImageNet-1k, in class directories.
probes: [sgd, knn]
curve: false
sgd: {epochs: 10, batch_size: 1024}
datasets:
  imagenet: {train: imagenet/train, test: imagenet/val}
