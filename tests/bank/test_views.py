import numpy as np
import pytest
import torch
from data.trees import picture
from scipy.stats import ks_2samp
from torchvision import transforms

from apl_gym.config.env_settings import BankSettings, ViewSettings
from apl_gym.config.overrides import override
from apl_gym.data.images import crop_box, make_view
from apl_gym.errors import InputError


@pytest.mark.parametrize("size", [(120, 90), (300, 20)])
def test_crops_are_drawn_as_torchvision_draws_them(size):
    rng, image = np.random.default_rng(0), picture(0, size)
    torch.manual_seed(0)
    boxes = (crop_box(*size, (0.08, 1), rng) for _ in range(500))
    ours = np.array([(top, left, bottom - top, right - left) for left, top, right, bottom in boxes])
    theirs = [transforms.RandomResizedCrop.get_params(image, (0.08, 1), (3 / 4, 4 / 3)) for _ in range(500)]
    assert ks_2samp(ours, theirs, method="asymp").pvalue.min() > 0.001


def test_views_are_distributed_like_those_of_torchvisions_transforms():
    def statistics(views):
        pixels = np.array(views, float)
        colourfulness, left_to_right = pixels.std(3).mean((1, 2)), (pixels[:, :, 0] - pixels[:, :, -1]).mean((1, 2))
        return np.column_stack([pixels.mean((1, 2)), pixels.std((1, 2, 3)), colourfulness, left_to_right])

    recipe = transforms.Compose(
        [
            transforms.RandomResizedCrop(16, interpolation=transforms.InterpolationMode.BICUBIC),
            transforms.RandomGrayscale(0.2),
            transforms.ColorJitter(0.4, 0.4, 0.4, 0.1),
            transforms.RandomHorizontalFlip(),
        ]
    )
    rng, image = np.random.default_rng(0), picture(3)
    torch.manual_seed(0)
    ours = statistics([make_view(image, 16, ViewSettings(), rng) for _ in range(600)])
    assert ks_2samp(ours, statistics([recipe(image) for _ in range(600)])).pvalue.min() > 0.001


@pytest.mark.parametrize(
    "recipe", [{"crop_scale": (1, 0.5)}, {"crop_scale": (0, 1)}, {"jitter": (0, 0, 0, 0.6)}, {"flip": 2}]
)
def test_an_impossible_recipe_is_refused(recipe):
    with pytest.raises(InputError, match=f"view_recipe.{next(iter(recipe))}"):
        override(BankSettings(), {"view_recipe": recipe})
