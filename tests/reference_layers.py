"""Layers for reference networks, built from PyTorch's own functions."""

import torch
from torch import nn
from torch.nn import functional


class MeanAndMaxPooling(nn.Module):
    def forward(self, maps):
        return torch.cat([functional.adaptive_avg_pool2d(maps, 1), functional.adaptive_max_pool2d(maps, 1)], 1).flatten(
            1
        )
