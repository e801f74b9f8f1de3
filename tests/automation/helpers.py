import numpy as np
import yaml
from PIL import Image, ImageDraw

from stn.training import compose, train
from tests import runs

TINY_BACKBONE = "timm/test_resnet"
FROZEN = ["model=st_backbone", f"model.backbone={TINY_BACKBONE}", "model.pretrained=true"]


def write_shapes(root, count=12, size=(40, 40), seed=0):
    """Upright triangles and squares, of many sizes and colors."""
    random = np.random.default_rng(seed)
    for name, corners in (("square", 4), ("triangle", 3)):
        (root / name).mkdir(parents=True)
        for index in range(count):
            image = Image.fromarray(random.integers(0, 90, (*size, 3), dtype=np.uint8))
            center = np.array(size[::-1]) * random.uniform(0.4, 0.6, 2)
            circle = (*center, min(size) * random.uniform(0.22, 0.36))
            color = tuple(random.integers(150, 255, 3).tolist())
            ImageDraw.Draw(image).regular_polygon(circle, corners, fill=color)
            image.save(root / name / f"{index}.png")
    return root


def run(folder, root, *overrides):
    given = ["data=image_folder", f"data.root={root}", *runs.QUIET, *overrides]
    return train(compose([*given, f"output_dir={folder}"]))


def stored(folder):
    return yaml.safe_load((folder / "config.yaml").read_text())
