import logging
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from thyroscope.backends.batch_kernel import BatchKernel
from thyroscope.backends.fused import FusedCnn
from thyroscope.backends.profile import GPU_PROFILE
from thyroscope.backends.transfer import download_tensors
from thyroscope.models.config import Architecture
from thyroscope.models.network import Network, convert_to_images


def sum_images(chunk_sizes, images, offset):
    chunk_sizes.append(len(images))
    return [images.sum(dim=(1, 2, 3)) + offset, images[:, 0, 0]]


def create_images(count):
    return torch.arange(count)[:, None, None, None].expand(count, 256, 256, 1)


@given(st.integers(1, 200))
def test_chunks_have_few_sizes_and_padding_is_removed(count):
    chunk_sizes = []
    sums, corners = BatchKernel(partial(sum_images, chunk_sizes), GPU_PROFILE)(create_images(count), 5)
    assert sums.tolist() == [index * 256**2 + 5 for index in range(count)]
    assert corners[:, 0].tolist() == list(range(count))
    assert set(chunk_sizes) <= {8, 16, 32, 64}


def test_compiled_function_always_gets_full_chunks(monkeypatch):
    chunk_sizes = []
    monkeypatch.setattr(torch, "compile", lambda function, **options: partial(sum_images, chunk_sizes))
    kernel = BatchKernel(partial(sum_images, []), GPU_PROFILE)
    kernel.compile(create_images(3), 0)
    assert len(kernel(create_images(70), 0)[0]) == 70
    assert chunk_sizes == [64] * 3


def raise_missing_compiler(images, offset):
    raise RuntimeError("no C compiler")


@pytest.mark.parametrize(
    "compiled", [raise_missing_compiler, lambda images, offset: sum_images([], 2 * images, offset)]
)
def test_failed_or_wrong_compilation_is_not_used(monkeypatch, caplog, compiled):
    monkeypatch.setattr(torch, "compile", lambda function, **options: compiled)
    kernel = BatchKernel(partial(sum_images, []), GPU_PROFILE)
    with caplog.at_level(logging.INFO, "thyroscope"):
        kernel.compile(create_images(3), 0)
    assert kernel(create_images(3), 0)[0].tolist() == [0, 256**2, 2 * 256**2]
    assert "Running without torch.compile" in caplog.text


@pytest.mark.parametrize("has_norms", [True, False])
@pytest.mark.parametrize("patch_size", [32, 75])
def test_fused_network_matches_its_definition(patch_size, has_norms):
    torch.manual_seed(0)
    pixels = torch.randint(256, (3, patch_size, patch_size, 3), dtype=torch.uint8)
    network = Network(Architecture(widths=(5, 8, 33), has_norms=has_norms), 2)
    with torch.no_grad():
        network.backbone(convert_to_images(pixels))  # Moves the batch norm statistics off their initial values.
        expected = network.eval().backbone(convert_to_images(pixels))
    backbone = network.fold_batch_norms().backbone
    torch.testing.assert_close(FusedCnn(backbone, torch.float32)(pixels), expected)
    torch.testing.assert_close(FusedCnn(backbone, torch.float16)(pixels), expected, rtol=0, atol=0.01 * expected.max())


def test_one_download_keeps_shapes_and_types():
    tensors = torch.rand(2, 3).T, torch.tensor([True, False]), torch.empty(0, 4), torch.tensor([2**24, -1])
    for array, tensor in zip(download_tensors(*tensors), tensors, strict=True):
        torch.testing.assert_close(torch.from_numpy(array), tensor, rtol=0, atol=0)
