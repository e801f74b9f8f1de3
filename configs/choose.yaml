# `stn choose data.root=photos output_dir=run`. The same command again goes on where it stopped.
data: {}  # root, and any other key of data=image_folder
task: {}  # options of the classification, such as class_weights
output_dir: null  # by default a new folder under outputs/
overwrite: false  # replace a run in that folder, once the new one is done
minutes: null  # start no further trial after this time; the result then depends on the machine
backbones: [timm/vit_small_patch14_dinov2.lvd142m, timm/resnet18.a1_in1k]  # [] downloads nothing
seed: 0
