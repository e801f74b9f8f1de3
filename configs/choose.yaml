# Example: `stn choose data.root=photos output_dir=run`. If it is interrupted, run the same command
# again to resume.
data: {}  # Set data.root. The other settings of `data=image_folder` are accepted too.
task: {}  # Options of the classification task, such as class_weights.
output_dir: null  # By default, a new folder is created under outputs/.
overwrite: false  # If true, an existing run in output_dir is replaced once the new run ends.
# A time limit for the search. Once it has passed, no new model is tried. With a limit, the chosen
# model can depend on the speed of the machine.
minutes: null
# The pretrained backbones to download and try. With `[]`, nothing is downloaded.
backbones: [timm/vit_small_patch14_dinov2.lvd142m, timm/resnet18.a1_in1k]
device: auto  # Or cpu, mps, cuda or cuda:NUMBER. `auto` chooses as `stn train` does.
seed: 0
