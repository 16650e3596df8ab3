# CamVid's street scenes (Brostow et al., 2009) with SegNet's 11 classes, in images/ and masks/ directories.
probes: [linear, unet]
datasets:
  camvid: {train: camvid/train, test: camvid/test, ignore: 11}
