import pytest
import torch

import fused_vendor as fv
from tests.support import on_row_targets

widths = pytest.mark.parametrize("width", [100, 40000])


@on_row_targets(opencl=True)
@widths
def test_a_fully_masked_row_gives_zeros(target, width):
    x, keep = target.make(3, width), target.make(3, width) > 0
    keep[1] = False
    for mask in (keep, torch.zeros_like(x).masked_fill(~keep, -torch.inf)):
        result = target.check(fv.masked_softmax, x, mask)
        assert (result[~keep] == 0).all()
        assert result.float().sum(-1).tolist() == pytest.approx([1, 0, 1], abs=0.01)


@on_row_targets(opencl=True)
@widths
@pytest.mark.parametrize("scale", [1.0, 0.0, -1.0])
def test_what_lies_under_a_boolean_mask_does_not_matter(target, width, scale):
    x, keep = target.make(3, width), target.make(3, width) > 0
    expected = target.run(fv.masked_softmax, x, keep, scale=scale)
    torch.testing.assert_close(expected, fv.masked_softmax(x, keep, scale=scale, backend="torch"))
    for poison in (torch.nan, torch.inf, -torch.inf):
        assert torch.equal(
            target.run(fv.masked_softmax, x.masked_fill(~keep, poison), keep, scale=scale), expected
        )


@on_row_targets(opencl=True)
@widths
def test_nan_that_is_kept_spreads_but_masked_positions_stay_zero(target, width):
    x, keep = target.make(width), torch.arange(width, device=target.device) % 2 == 0
    x[0] = torch.nan
    result = target.run(fv.masked_softmax, x, keep)
    assert result[keep].isnan().all()
    assert (result[~keep] == 0).all()


@on_row_targets(opencl=True)
def test_one_finite_value_among_minus_infinities(target):
    x = target.full((100000,), -torch.inf)
    x[50000] = -3
    assert torch.equal(target.run(fv.masked_softmax, x), x.isfinite().to(x.dtype))
    assert torch.equal(target.run(fv.log_softmax, x), x + 3)


@on_row_targets(opencl=True)
@widths
def test_an_additive_row_of_the_lowest_value_stays_finite(target, width):
    x, mask = target.make(2, width), target.full((2, width), torch.finfo(target.dtype).min)
    expected = (x.float() + mask.float()).softmax(-1).to(x.dtype)
    torch.testing.assert_close(target.run(fv.masked_softmax, x, mask), expected)


@on_row_targets(opencl=True)
@widths
def test_large_logits_do_not_overflow(target, width):
    x = target.make(4, width, scale=3) + 1000
    target.check(fv.masked_softmax, x)
    target.check(fv.log_softmax, x)
