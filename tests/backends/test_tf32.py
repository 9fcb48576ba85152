import torch

from thyroscope.backends.tf32 import disable_tf32


def test_tf32_is_disabled_until_the_last_context_exits():
    expected = torch.backends.cudnn.conv.fp32_precision
    first_context, second_context = disable_tf32(), disable_tf32()
    first_context.__enter__()
    with second_context:
        first_context.__exit__(None, None, None)
        assert torch.backends.cudnn.conv.fp32_precision == "ieee"
    assert torch.backends.cudnn.conv.fp32_precision == expected != "ieee"
