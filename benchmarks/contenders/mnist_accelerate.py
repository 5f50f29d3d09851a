"""The reference recipe with Hugging Face Accelerate: prepare everything, and let it run the backward pass."""

import sys

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.nn import functional as F

from benchmarks.contenders.figures import now, report
from benchmarks.contenders.mnist_textbook import RATE, lenet, loader, mnist


def main(data_dir: str, epochs: str, kind: str, processes: str) -> None:
    accelerator = Accelerator(cpu=kind == "cpu")
    assert accelerator.num_processes == int(processes), "Accelerate did not join the processes that torchrun started"
    set_seed(0)
    network = lenet()
    model, optimizer, train, test = accelerator.prepare(
        network,
        torch.optim.Adam(network.parameters(), RATE),
        loader(mnist(data_dir, train=True), int(processes), shuffle=True),
        loader(mnist(data_dir, train=False), int(processes)),
    )

    accelerator.wait_for_everyone()
    start = now()
    for _ in range(int(epochs)):
        for images, labels in train:
            optimizer.zero_grad()
            accelerator.backward(F.cross_entropy(model(images), labels))
            optimizer.step()
    report(train_seconds=now() - start)

    with torch.no_grad():
        hits = [accelerator.gather_for_metrics((model(images).argmax(1) == labels).float()) for images, labels in test]
    report(**{"Accuracy/test": float(torch.cat(hits).mean())})
    accelerator.end_training()


if __name__ == "__main__":
    main(*sys.argv[1:])
