"""`detr_reference.py REPOSITORY THRESHOLD FILE...` prints transformers' own boxes, with timm."""

import json
import sys

import torch
from PIL import Image, ImageOps

if __name__ == "__main__":
    # timm imports torchvision, whose compiled operators load only beside the torch that they were
    # built for. None is called here, but importing it needs these two to be declared.
    if torch.version.cuda is None:
        for name in ("nms", "qnms"):
            torch.library.define(f"torchvision::{name}", "(Tensor a, Tensor b, float c) -> Tensor")
    from transformers import DetrForObjectDetection, DetrImageProcessorPil

    repository, threshold, *files = sys.argv[1:]
    model = DetrForObjectDetection.from_pretrained(repository).eval()
    assert model.config.backbone_config.model_type == "timm_backbone"
    processor = DetrImageProcessorPil.from_pretrained(repository)
    for file in files:
        image = ImageOps.exif_transpose(Image.open(file)).convert("RGB")
        with torch.inference_mode():
            outputs = model(**processor(image, return_tensors="pt"))
        sizes = [image.size[::-1]]
        (found,) = processor.post_process_object_detection(outputs, float(threshold), sizes)
        best = found["scores"].argsort(descending=True)
        found = {name: values[best].tolist() for name, values in found.items()}
        print(json.dumps(found | {"labels": [model.config.id2label[n] for n in found["labels"]]}))
