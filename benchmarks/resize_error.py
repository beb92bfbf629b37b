"""The largest difference between T.Resize and torchvision's Resize on PIL images, for each filter."""

import argparse
import random
from pathlib import Path

import numpy as np
from measuring import jpegs_in
from PIL import Image
from torchvision import transforms

import feedline as fl
from feedline import transforms as T

FILTERS = ("nearest", "box", "bilinear", "hamming", "bicubic", "lanczos")
SHORTEST_SIDE, LONGEST_SIDE = 16, 640


def largest_difference(client: fl.Client, photo: Image.Image, size: tuple[int, int], name: str) -> int:
    pipeline = fl.arrays({"image": np.asarray(photo)[None]}).map(T.Resize(size, interpolation=name)).batch(1)
    ours = client.stream(pipeline, columns="image", rank=0, world_size=1).peek()[0]
    theirs = transforms.Resize(size, transforms.InterpolationMode(name))(photo)
    return int(np.abs(ours.astype(int) - np.asarray(theirs)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photos", type=Path, help="a folder with JPEGs")
    parser.add_argument("--count", type=int, default=60, help="the number of photos, each resized to a random size")
    options = parser.parse_args()
    rng, largest = random.Random(0), dict.fromkeys(FILTERS, 0)
    paths = rng.sample(sorted(jpegs_in(options.photos)), options.count)
    with fl.local() as client:
        for path in paths:
            photo = Image.open(path).convert("RGB")
            size = rng.randint(SHORTEST_SIDE, LONGEST_SIDE), rng.randint(SHORTEST_SIDE, LONGEST_SIDE)
            for name in FILTERS:
                largest[name] = max(largest[name], largest_difference(client, photo, size, name))
    print(f"The largest difference on {len(paths)} photos, in levels of 255, with Pillow {Image.__version__}:")
    for name, levels in largest.items():
        print(f"{name:10}{levels:3}")


if __name__ == "__main__":
    main()
