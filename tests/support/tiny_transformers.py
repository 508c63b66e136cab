"""Tiny seeded models, saved as transformers saves real ones. Needs torch, and no network."""

import io
import string

import numpy as np
import torch
import transformers
from PIL import Image

TEXTS = ["a", "Big cats nap in New York.", "so " * 30, "Où est-il?"]


def tiny_bert(folder, kind="BertForSequenceClassification", **settings):
    letters = string.ascii_lowercase
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *(f"##{c}" for c in letters)]
    config = getattr(transformers, kind).config_class(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=98,
        pad_token_id=0,
        initializer_range=0.5,
        **settings,
    )
    torch.manual_seed(0)
    getattr(transformers, kind)(config).save_pretrained(folder)
    vocabulary = {word: number for number, word in enumerate(words)}
    transformers.BertTokenizer(vocab=vocabulary, model_max_length=96).save_pretrained(folder)
    return folder


def tiny_vit(folder, kind="ViTForImageClassification"):
    config = transformers.ViTConfig(
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        image_size=32,
        patch_size=8,
        initializer_range=0.2,
        id2label=dict(enumerate(["ant", "bee", "cat"])),
    )
    torch.manual_seed(0)
    getattr(transformers, kind)(config).save_pretrained(folder)
    transformers.ViTImageProcessorPil(size={"height": 32, "width": 32}).save_pretrained(folder)
    return folder


def noise_png(height, width):
    file = io.BytesIO()
    pixels = np.random.default_rng(height).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
