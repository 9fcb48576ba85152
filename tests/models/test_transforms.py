import torch

from thyroscope.models.transforms import augment_images


def test_augmentation_produces_all_eight_orientations_and_varies_stain_more_than_background():
    torch.manual_seed(0)
    image = torch.full((3, 4, 4), 0.95)
    image[:, 0, 1] = 0.4
    augmented = augment_images(image.expand(200, 3, 4, 4).clone()).mean(dim=1).flatten(1)
    assert len(augmented.argmin(dim=1).unique()) == 8
    assert augmented.amin(dim=1).std() > 2 * augmented.amax(dim=1).std()
