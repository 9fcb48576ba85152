import pytest
import torch

from thyroscope.models.config import Architecture
from thyroscope.models.network import Network, convert_to_images

winograd = pytest.importorskip("thyroscope.backends.winograd", exc_type=ImportError)


@pytest.mark.parametrize("has_norms", [True, False])
@pytest.mark.parametrize(
    ("patch_size", "widths"), [(256, (64, 64, 128, 256, 512)), (32, (8,) * 5), (75, (5, 7, 33)), (145, (4, 16))]
)
def test_winograd_features_match_pytorch(patch_size, widths, has_norms):
    torch.manual_seed(0)
    pixels = torch.randint(256, (2, patch_size, patch_size, 3), dtype=torch.uint8)
    network = Network(Architecture(widths=widths, has_norms=has_norms), 2)
    images = convert_to_images(pixels)
    with torch.no_grad():
        network.backbone(images)  # Moves the batch norm statistics off their initial values.
        expected = network.eval().backbone(images)
    encoder = winograd.WinogradCnn(network.fold_batch_norms().move_to(torch.device("cpu")).backbone, patch_size)
    assert encoder(pixels) == pytest.approx(expected.numpy(), abs=1e-4 * float(expected.max()))
