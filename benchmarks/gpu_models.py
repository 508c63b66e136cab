"""The architectures of ResNet-50 and MiniLM-L6 in plain PyTorch, with seeded weights."""

from typing import Any

import torch
from torch import nn

# The base class is untyped where PyTorch is not installed.
Module: Any = nn.Module


def _convolution(given: int, made: int, size: int, stride: int = 1) -> list[Any]:
    layer = nn.Conv2d(given, made, size, stride, size // 2, bias=False)
    # The default start shrinks each layer's output, until every image gives the same answer.
    nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
    return [layer, nn.BatchNorm2d(made)]


class Bottleneck(Module):  # type: ignore[misc]
    def __init__(self, given: int, width: int, stride: int) -> None:
        super().__init__()
        self.main = nn.Sequential(
            *_convolution(given, width, 1), nn.ReLU(),
            *_convolution(width, width, 3, stride), nn.ReLU(),
            *_convolution(width, width * 4, 1),
        )  # fmt: skip
        changes = given != width * 4
        self.side = nn.Sequential(*_convolution(given, width * 4, 1, stride) if changes else ())

    def forward(self, x: Any) -> Any:
        return torch.relu(self.main(x) + self.side(x))


class ResNet50(Module):  # type: ignore[misc]
    """UINT8 [3, 224, 224] to 1000 logits."""

    def __init__(self) -> None:
        super().__init__()
        self.register_buffer("scale", torch.full((3, 1, 1), 1 / 255))
        layers, given = [*_convolution(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
        for width, depth in ((64, 3), (128, 4), (256, 6), (512, 3)):
            for block in range(depth):
                layers.append(Bottleneck(given, width, 2 if width > 64 and not block else 1))
                given = width * 4
        self.layers, self.head = nn.Sequential(*layers), nn.Linear(given, 1000)

    def forward(self, x: Any) -> Any:
        return self.head(self.layers(x * self.scale - 0.5).mean((2, 3)))

    @staticmethod
    def inputs(count: int) -> Any:
        """Noise of another brightness in each image and channel, so that answers differ."""
        return (torch.rand(count, 3, 224, 224) * torch.rand(count, 3, 1, 1) * 255).to(torch.uint8)


class Attention(Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.heads, self.joined = nn.Linear(384, 3 * 384), nn.Linear(384, 384)
        self.wide = nn.Sequential(nn.Linear(384, 1536), nn.GELU(), nn.Linear(1536, 384))
        self.first, self.second = nn.LayerNorm(384), nn.LayerNorm(384)

    def forward(self, x: Any) -> Any:
        parts = self.heads(x).unflatten(2, (3, 12, 32)).permute(2, 0, 3, 1, 4)
        attended = nn.functional.scaled_dot_product_attention(parts[0], parts[1], parts[2])
        x = self.first(x + self.joined(attended.transpose(1, 2).flatten(2)))
        return self.second(x + self.wide(x))


class MiniLM(Module):  # type: ignore[misc]
    """128 token ids to their mean vector of 384."""

    def __init__(self) -> None:
        super().__init__()
        self.words, self.places = nn.Embedding(30522, 384), nn.Parameter(torch.randn(128, 384))
        self.layers = nn.Sequential(nn.LayerNorm(384), *(Attention() for _ in range(6)))

    def forward(self, x: Any) -> Any:
        return self.layers(self.words(x) + self.places).mean(1)

    @staticmethod
    def inputs(count: int) -> Any:
        return torch.randint(0, 30522, (count, 128), dtype=torch.int32)


def seeded(name: str, count: int) -> tuple[Any, Any]:
    """A model in evaluation mode, and a batch of inputs for it."""
    torch.manual_seed(0)
    kinds: dict[str, Any] = {"ResNet-50": ResNet50, "MiniLM": MiniLM}
    model = kinds[name]().eval()
    return model, model.inputs(count)
