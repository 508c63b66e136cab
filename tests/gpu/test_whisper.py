"""Whisper's layers on a GPU, against transformers on the CPU."""

import numpy as np
import pytest

pytestmark = [pytest.mark.gpu, pytest.mark.heavy]


@pytest.mark.parametrize(("dtype", "error"), [("float32", 5e-3), ("float16", 2e-2)])
def test_windows_at_different_tokens_get_the_logits_of_transformers(device, dtype, error):
    import torch
    import transformers

    from workers.runtimes.transformers.speech.network import Network

    torch.manual_seed(0)
    module = transformers.WhisperForConditionalGeneration(transformers.WhisperConfig()).eval()
    windows, tokens = torch.randn(2, 80, 3000), torch.randint(0, 50_000, (2, 6))
    with torch.inference_mode():
        expected = module(windows, decoder_input_ids=tokens).logits.numpy()[[0, 1], [3, 5]]
    network = Network(module.to(device, getattr(torch, dtype)), rows=3)
    for at, (row, count) in enumerate([(0, 3), (2, 5)]):
        network.encode(row, windows[at])
        network.start(row, tokens[at, :count].tolist(), [0])
    got = network.step([0, 2], [int(tokens[0, 3]), int(tokens[1, 5])], [3, 5])
    np.testing.assert_allclose(got, expected, atol=error * np.abs(expected).max())
