"""The hooks on CUDA graphs, as far as they can be tested without a GPU."""

from unittest import mock

import pytest
import torch

import eagerlayout
from tests.support import raised


@pytest.mark.parametrize("fails", [False, True])
def test_a_captures_stream_is_left_however_the_capture_ends(fails):
    context = mock.MagicMock(_enable_annotations=False)
    context.cuda_graph.capture_end.side_effect = torch.OutOfMemoryError("full") if fails else None
    with eagerlayout.enable():
        error = raised(lambda: torch.cuda.graph.__exit__(context, None, None, None))
    assert (error is not None) == fails
    context.stream_ctx.__exit__.assert_called_once()
