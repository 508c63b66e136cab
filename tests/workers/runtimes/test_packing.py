"""A classifier that skips padding and its last layer's other tokens gives the library's logits."""

import pytest

pytestmark = [pytest.mark.heavy, pytest.mark.small]


def test_each_encoder_classifies_as_transformers_does():
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    from workers.runtimes.transformers.packing import ENCODERS, EncoderPacking, first_tokens_only

    torch.manual_seed(0)
    mask = torch.arange(7) < torch.tensor([[3], [7], [1], [5]])
    inputs = {"input_ids": torch.randint(2, 30, (4, 7)), "attention_mask": mask.long()}
    sizes = {"vocab_size": 30, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    for family in ENCODERS:
        config = transformers.AutoConfig.for_model(family, **sizes, initializer_range=0.3)
        module = transformers.AutoModelForSequenceClassification.from_config(config).eval()
        expected = module(**inputs).logits
        assert (expected[0] - expected[1]).abs().max() > 1e-2, family
        packing = EncoderPacking(module)
        packing.mask = mask
        assert torch.allclose(module(**inputs).logits, expected, atol=1e-4), family
        with packing.suspended():
            # As in the graph that `optimize` exports.
            hooks = first_tokens_only(module, lambda hidden: hidden[:, :1])
            assert bool(hooks) == (family != "distilbert")
            assert torch.allclose(module(**inputs).logits, expected, atol=1e-4), family
