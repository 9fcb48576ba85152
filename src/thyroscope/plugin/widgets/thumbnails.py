"""A cache of thumbnails that are read in the background when they are first painted."""

from collections.abc import Callable
from functools import partial

from qtpy.QtCore import QTimer
from qtpy.QtGui import QPixmap
from qtpy.QtWidgets import QAbstractScrollArea

from thyroscope.arrays import Pixels
from thyroscope.plugin.widgets.factory import create_pixmap
from thyroscope.plugin.widgets.job_bar import JobBar
from thyroscope.plugin.widgets.message_log import MessageLog
from thyroscope.workflows.project.panel_jobs import read_patches_job

_MAX_CACHED_PIXELS = 30_000_000
_POLL_INTERVAL_MS = 30


class ThumbnailCache:
    """Holds thumbnails by integer key, and repaints `view` as they arrive."""

    def __init__(self, view: QAbstractScrollArea, message_log: MessageLog) -> None:
        self._view = view
        self._job_bar = JobBar(message_log, hidden_parent=view, poll_interval_ms=_POLL_INTERVAL_MS)
        self._job_bar.busy_changed.connect(lambda _: self.repaint_view())
        self._read_image: Callable[[int], Pixels] | None = None
        self._size = 1
        self._thumbnails: dict[int, QPixmap | None] = {}
        self._requested_keys: dict[int, None] = {}  # An ordered set.
        self._timer = QTimer(self._job_bar)
        self._timer.setSingleShot(True)
        self._timer.timeout.connect(self._load_requested)

    def reset(self, read_image: Callable[[int], Pixels] | None, size: int) -> None:
        """Empty the cache. `read_image` runs on a background thread, and its images are scaled to `size` pixels."""
        self._job_bar.discard_job()
        self._read_image, self._size = read_image, size
        self._thumbnails, self._requested_keys = {}, {}

    def request(self, key: int) -> QPixmap | None:
        """Return the thumbnail of `key`, or None while it is read or if it is unreadable."""
        if key not in self._thumbnails and not self._job_bar.is_busy:
            self._requested_keys[key] = None
            self._timer.start(0)
        return self._thumbnails.get(key)

    def repaint_view(self) -> None:
        if viewport := self._view.viewport():
            viewport.update()

    def _load_requested(self) -> None:
        keys, self._requested_keys = list(self._requested_keys), {}
        self._thumbnails = dict(list(self._thumbnails.items())[-_MAX_CACHED_PIXELS // self._size**2 :])
        # With this entry, an unreadable image is not retried.
        self._thumbnails |= dict.fromkeys(keys)
        if self._read_image and keys:
            self._job_bar.start(partial(read_patches_job, self._read_image, keys), on_partials=self._add_thumbnails)

    def _add_thumbnails(self, images: list[tuple[int, Pixels]]) -> None:
        self._thumbnails |= {key: create_pixmap(pixels, self._size) for key, pixels in images}
        self.repaint_view()
