"""The cell detector's networks: a U-Net for the maps, a head that outlines nuclei, and a screener that skips blood."""

from typing import Self

import safetensors.torch
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

from thyroscope.nuclei.channels import MAP_STRIDE, Channel
from thyroscope.nuclei.outlines import RAY_COUNT, RAY_DIRECTIONS

_WIDTHS = (16, 32, 64, 96)
_SCREENER_WIDTHS = (16, 32, 48)
_FEATURE_STRIDE = 4
# In input pixels.
_FEATURE_SPACING = 6.0
_TYPICAL_RADIUS = 8.0
_EDGE_OFFSETS = (-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0)


def _create_block(in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(in_channels, out_channels, kernel_size, stride, (kernel_size - 1) // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def sample_bilinear(images: Tensor, points: Tensor, stride: int = 1) -> Tensor:
    """Return the (B, C, N, K) values of (B, C, H, W) `images` at (B, N, K, 2) y, x `points`.

    `points` are in input pixels from the top left corner, and one pixel of `images` spans `stride` of them.
    """
    height, width = images.shape[2:]
    grid = torch.stack([points[..., 1] * (2 / stride / width), points[..., 0] * (2 / stride / height)], dim=-1) - 1
    return functional.grid_sample(images, grid, padding_mode="border", align_corners=False)


class OutlineHead(nn.Module):
    """Estimates an outline from the features around a point, then fits each ray to the edge in the image."""

    def __init__(self) -> None:
        super().__init__()
        steps = _FEATURE_SPACING * torch.arange(-1.0, 2.0)
        self.feature_offsets = nn.Buffer(torch.cartesian_prod(steps, steps), persistent=False)
        self.directions = nn.Buffer(torch.from_numpy(RAY_DIRECTIONS).float(), persistent=False)
        self.edge_offsets = nn.Buffer(torch.tensor(_EDGE_OFFSETS), persistent=False)
        self.estimate = nn.Sequential(nn.Linear(9 * _WIDTHS[1], 128), nn.ReLU(), nn.Linear(128, 2 + RAY_COUNT))
        self.refine = nn.Sequential(
            nn.Conv1d(3 * len(_EDGE_OFFSETS) + 1, 24, 3, padding=1, padding_mode="circular"),
            nn.ReLU(),
            nn.Conv1d(24, 1, 3, padding=1, padding_mode="circular"),
        )

    def forward(self, images: Tensor, features: Tensor, points: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the (B, N, 2) centers and the initial and final (B, N, RAY_COUNT) radii of the nuclei at `points`.

        Args:
            images: The network's input, (B, 3, H, W).
            features: The second output of `DetectorNetwork`.
            points: (B, N, 2) y, x. Each should lie inside a nucleus.
        """
        samples = sample_bilinear(features, points[:, :, None] + self.feature_offsets, _FEATURE_STRIDE)
        estimates = self.estimate(samples.permute(0, 2, 3, 1).flatten(2))
        centers = points + estimates[..., :2]
        radii = _TYPICAL_RADIUS * torch.exp(0.25 * estimates[..., 2:])
        distances = radii.detach()[..., None, :] + self.edge_offsets[:, None]
        edge_points = centers.detach()[:, :, None, None] + distances[..., None] * self.directions
        profiles = torch.log(sample_bilinear(images, edge_points.flatten(2, 3)) + 0.05)
        profiles = profiles.permute(0, 2, 1, 3).reshape(-1, 3, len(_EDGE_OFFSETS), RAY_COUNT)
        profiles = profiles - profiles.mean(dim=2, keepdim=True)
        profiles = profiles / (profiles.square().mean(dim=(1, 2, 3), keepdim=True).sqrt() + 0.03)
        shapes = (radii - radii.mean(dim=2, keepdim=True)).detach().reshape(-1, 1, RAY_COUNT)
        corrections = self.refine(torch.cat([profiles.flatten(1, 2), shapes], dim=1)).reshape(radii.shape)
        return centers, radii, (radii.detach() + corrections).clamp(min=1)


class Screener(nn.Module):
    """Predicts coarse maps from images at half the detector's resolution, with a tenth of its arithmetic.

    Its center map is the probability that a map pixel holds a nucleus. The other maps are fractions of its area.
    """

    def __init__(self) -> None:
        super().__init__()
        stem_width, middle_width, width = _SCREENER_WIDTHS
        self.encoder = nn.Sequential(
            _create_block(3, stem_width, kernel_size=4, stride=2),
            _create_block(stem_width, middle_width, stride=2),
            _create_block(middle_width, middle_width),
            _create_block(middle_width, width, stride=2),
        )
        self.context = nn.Sequential(_create_block(width, width), _create_block(width, width))
        self.map_head = nn.Conv2d(width, len(Channel), 1)

    def forward(self, images: Tensor) -> Tensor:
        """Return the (B, len(Channel), H / 8, W / 8) logits of (B, 3, H, W) `images` in 0–1."""
        features = self.encoder(1 - images)
        logits: Tensor = self.map_head(features + self.context(features))
        return logits


class DetectorNetwork(nn.Module):
    """Works on RGB images at `DETECTOR_MPP`. Most of it runs at a quarter of that resolution or less."""

    def __init__(self) -> None:
        super().__init__()
        stem_width, *widths = _WIDTHS
        self.stem = _create_block(3, stem_width, kernel_size=4, stride=2)
        self.encoder = nn.ModuleList(
            nn.Sequential(_create_block(previous, width, stride=2), _create_block(width, width))
            for previous, width in zip(_WIDTHS, widths, strict=False)
        )
        self.context = _create_block(widths[-1], widths[-1])
        pairs = list(zip(widths[:0:-1], widths[-2::-1], strict=True))
        self.projections = nn.ModuleList(nn.Conv2d(coarse, fine, 1) for coarse, fine in pairs)
        self.decoder = nn.ModuleList(_create_block(fine, fine) for _, fine in pairs)
        self.output_block = _create_block(widths[0], widths[0])
        self.map_head = nn.Conv2d(widths[0], len(Channel) * (_FEATURE_STRIDE // MAP_STRIDE) ** 2, 1)
        self.outline_head = OutlineHead()
        self.screener = Screener()

    def forward(self, images: Tensor) -> tuple[Tensor, Tensor]:
        """Return the (B, len(Channel), H / 2, W / 2) logits and the features of (B, 3, H, W) `images` in 0–1."""
        block_logits, features = self.forward_blocks(1 - images)
        return functional.pixel_shuffle(block_logits, _FEATURE_STRIDE // MAP_STRIDE), features

    def forward_blocks(self, negatives: Tensor) -> tuple[Tensor, Tensor]:
        """Return the outputs of `forward`, but with each 2 × 2 block of a map's logits in four channels.

        `negatives` is 1 − images, so that zero padding equals a bright background.
        """
        skips = [self.encoder[0](self.stem(negatives))]
        for stage in self.encoder[1:]:
            skips.append(stage(skips[-1]))
        features = skips.pop()
        features = features + self.context(features)
        for projection, block in zip(self.projections, self.decoder, strict=True):
            features = block(functional.interpolate(projection(features), scale_factor=2.0).add_(skips.pop()))
        features = features + self.output_block(features)
        return self.map_head(features), features

    def fold_batch_norms(self) -> Self:
        """Switch to eval mode, and merge each batch norm into its convolution in place."""
        for block in list(self.eval().modules()):
            if isinstance(block, nn.Sequential) and isinstance(block[1], nn.BatchNorm2d):
                assert isinstance(block[0], nn.Conv2d)
                block[0], block[1] = fuse_conv_bn_eval(block[0], block[1]), nn.Identity()
        return self

    def move_to(self, device: torch.device) -> Self:
        """Move the network to `device` in place, with channels-last convolutions."""
        return self.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload, no-any-return]

    def serialize(self) -> bytes:
        """Return the weights in safetensors format, with the convolutions in float16."""
        tensors = {name: tensor.half() if tensor.ndim == 4 else tensor for name, tensor in self.state_dict().items()}
        return safetensors.torch.save({name: tensor.cpu().contiguous() for name, tensor in tensors.items()})

    @classmethod
    def deserialize(cls, content: bytes) -> Self:
        # Initialization must not advance the caller's random state.
        with torch.random.fork_rng(devices=[]):
            network = cls()
        network.load_state_dict(safetensors.torch.load(content))
        return network.eval()
