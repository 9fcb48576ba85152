"""Devices, numeric precision and CPU kernels."""
