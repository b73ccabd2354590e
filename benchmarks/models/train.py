"""Train a small model for a step or a few, and print each step's loss.

    TORCH_DEVICE_BACKEND_AUTOLOAD=0 python benchmarks/models/train.py llama
    gradfuzz record benchmarks/models/train.py bert --autocast
    gradfuzz emulate benchmarks/models/train.py vit --device npu

The weights and the batch are made on the CPU from a fixed seed, so devices can be compared.
"""

import argparse
import sys

import torch
from architectures import ARCHITECTURES


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description="Train a small model, and print its loss.")
    parser.add_argument("model", choices=ARCHITECTURES)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--autocast", action="store_true", help="run the forward pass in bfloat16")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument(
        "--no-dropout", action="store_true", help="for comparing devices, whose masks differ"
    )
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    if arguments.device.startswith("npu"):
        import torch_npu  # noqa: F401  Importing it registers the device.
    else:
        # transformers imports torch_npu wherever it is installed, which fails without CANN.
        sys.modules.setdefault("torch_npu", None)
    device = torch.device(arguments.device)

    torch.manual_seed(0)
    model, batch = ARCHITECTURES[arguments.model]()
    model.to(device)
    batch = {name: tensor.to(device) for name, tensor in batch.items()}
    # Attention keeps its dropout rate as a number, so only evaluation mode turns all of it off.
    model.train(not arguments.no_dropout)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

    for step in range(1, arguments.steps + 1):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16, enabled=arguments.autocast):
            loss = model(**batch)["loss"]
        loss.backward()
        optimizer.step()
        print(f"step {step}: loss {loss.item():.6f}")


if __name__ == "__main__":
    main()
