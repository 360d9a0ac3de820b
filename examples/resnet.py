"""Classifies pictures with a pretrained ResNet-18. Needs `pip install huggingface_hub pillow`.

python examples/resnet.py cat.jpg    # Prints the five likeliest of ImageNet's 1,000 class numbers.
"""

import argparse

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps

from uopc import Tensor, jit, nn, no_grad

CHECKPOINT = "timm/resnet18.a1_in1k"
SIDE, CROP_SHARE = 224, 0.95
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


class Block:
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)
        self.downsample = (
            [nn.Conv2d(inputs, outputs, 1, stride, bias=False), nn.BatchNorm2d(outputs)]
            if stride > 1
            else []
        )

    def __call__(self, x: Tensor) -> Tensor:
        change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (x.sequential(self.downsample) + change).relu()


class ResNet18:
    """Its attributes have the checkpoint's names."""

    def __init__(self, classes: int = 1000) -> None:
        self.conv1 = nn.Conv2d(3, 64, 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(64)
        self.layer1 = [Block(64, 64, 1), Block(64, 64, 1)]
        self.layer2 = [Block(64, 128, 2), Block(128, 128, 1)]
        self.layer3 = [Block(128, 256, 2), Block(256, 256, 1)]
        self.layer4 = [Block(256, 512, 2), Block(512, 512, 1)]
        self.fc = nn.Linear(512, classes)

    def __call__(self, x: Tensor) -> Tensor:
        x = self.bn1(self.conv1(x)).relu().max_pool2d(3, stride=2, padding=1)
        x = x.sequential([*self.layer1, *self.layer2, *self.layer3, *self.layer4])
        return self.fc(x.mean((2, 3)))


def checkpoint_path() -> str:
    return hf_hub_download(CHECKPOINT, "model.safetensors")


def pretrained() -> ResNet18:
    model = ResNet18()
    nn.state.load_state_dict(model, nn.state.safe_load(checkpoint_path()))
    return model


def load_picture(path: str) -> Tensor:
    """The middle of a picture as the network was trained to see it: (1, 3, 224, 224)."""
    with Image.open(path) as picture:
        square = ImageOps.fit(picture.convert("RGB"), (SIDE, SIDE), bleed=(1 - CROP_SHARE) / 2)
    pixels = (Tensor(np.asarray(square)) / 255 - Tensor(MEAN)) / Tensor(STD)
    return pixels.permute(2, 0, 1).unsqueeze(0)


def main() -> None:
    parser = argparse.ArgumentParser(description="Classifies pictures with ResNet-18.")
    parser.add_argument("pictures", nargs="+", metavar="PICTURE")
    paths = parser.parse_args().pictures
    try:
        pictures = [load_picture(path) for path in paths]
    except OSError as error:
        parser.error(str(error))
    model = jit(pretrained())
    for path, picture in zip(paths, pictures, strict=True):
        with no_grad():
            chances, classes = model(picture)[0].softmax().topk(5)
        best = zip(classes.tolist(), chances.tolist(), strict=True)
        print(f"{path}:", ", ".join(f"class {number} {chance:.1%}" for number, chance in best))


if __name__ == "__main__":
    main()
