"""Combining channels that a file stores separately."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from thyroscope.slides.protocol import Samples, Tiles


def stack_channels(channels: Sequence[Tiles]) -> Tiles:
    """Return tiles that stack `channels` on the last axis. A tile missing from any channel counts as unscanned."""

    def decode_tile(row: int, column: int) -> Samples | None:
        decoded = [samples for channel in channels if (samples := channel.decode(row, column)) is not None]
        return np.dstack(decoded) if len(decoded) == len(channels) else None

    return channels[0] if len(channels) == 1 else replace(channels[0], decode=decode_tile, decode_batch=None)


def is_fluorescence(channel_count: int) -> bool:
    """Return whether `channel_count` separate channels imply fluorescence. 1 may be grayscale, and 3 may be RGB."""
    return channel_count not in (1, 3)
