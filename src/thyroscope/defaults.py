"""Defaults and choices shared by the CLI and the plugin. This module has no imports, so that `--help` is fast."""

DEVICES = ("auto", "cpu", "cuda", "mps")
PRECISIONS = ("auto", "fp32", "bf16", "fp16")
DEFAULT_PRETRAINED_ENCODER = "vit_small_patch14_dinov2.lvd142m"
PAPER_BASELINES = ("vgg16.tv_in1k", "inception_v3.tv_in1k", "mobilenetv2_100.ra_in1k")
DEFAULT_DETECTOR_STEP_COUNT = 500
DEFAULT_REVIEW_COUNT = 50
DEFAULT_SENSITIVITY = 0.95
DEFAULT_SIMILAR_COUNT = 24
DEFAULT_MAP_POINTS = 3000
MPP_AT_1X = 10.0
"""The µm per pixel at a magnification of 1×. By convention, a 10× objective gives 1 µm per pixel."""
ASSUMED_MPP = 0.5
"""Used for display and for required metadata if a slide has no pixel size. No measurement depends on it."""
