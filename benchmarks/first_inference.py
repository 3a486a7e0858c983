"""Prints the seconds from opening the device to ResNet-50's first result, in a process of its own."""

import time

import numpy as np

from benchmarks.resnet50 import random_layers
from ruda.kernels import asarray


def main() -> None:
    from resnet import ResNet

    layers, image = random_layers(), np.ones((1, 224, 224, 3), np.float32).transpose(0, 3, 1, 2)
    began = time.perf_counter()
    ResNet(layers)(asarray(image)).numpy()
    print(time.perf_counter() - began)


if __name__ == "__main__":
    main()
