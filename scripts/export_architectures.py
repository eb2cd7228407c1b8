"""Export float architectures that are not in the zoo, with random weights.

Usage: export_architectures.py OUTDIR [NAME ...]      (needs torch and transformers)

Rules were written with the `development` and `first-held-out` models in view; the latter only
after their first score. `held-out` models are only scored.
"""

import sys
from pathlib import Path

import torch
import transformers as hf

IMAGE = torch.zeros(1, 3, 224, 224)
TOKENS = torch.ones(1, 128, dtype=torch.long)
SMALL = {"num_hidden_layers": 3, "vocab_size": 4000}
LLM = {"hidden_size": 512, "intermediate_size": 1024, "num_attention_heads": 8, **SMALL}

# Name: (transformers prefix, configuration, input, whether FP16)
SETS = {
    "development": {
        "gpt2": ("GPT2", {"n_layer": 2, "vocab_size": 4000}, TOKENS, True),
        "roberta": ("Roberta", SMALL, TOKENS, False),
        "mobilevit": ("MobileViT", {}, torch.zeros(1, 3, 256, 256), False),
        "mobilenet_v1": ("MobileNetV1", {}, IMAGE, True),
        "convnext_v2": ("ConvNextV2", {"depths": [1, 1, 2, 1]}, IMAGE, True),
        "dinov2": ("Dinov2", {"num_hidden_layers": 2, "image_size": 224}, IMAGE, False),
        "gpt_neox": ("GPTNeoX", LLM, TOKENS, True),
    },
    "first-held-out": {
        "distilbert": ("DistilBert", {"n_layers": 3, "vocab_size": 4000}, TOKENS, True),
        "regnet": ("RegNet", {}, IMAGE, True),
        "poolformer": ("PoolFormer", {}, IMAGE, False),
        "deit": ("DeiT", {"num_hidden_layers": 3}, IMAGE, False),
        "qwen2": ("Qwen2", {"num_key_value_heads": 2, **LLM}, TOKENS, True),
        "opt": ("OPT", SMALL, TOKENS, False),
        "pvt": ("Pvt", {}, IMAGE, True),
        "levit": ("Levit", {}, IMAGE, False),
    },
    "held-out": {
        "albert": (
            "Albert",
            {"hidden_size": 512, "num_attention_heads": 8, "intermediate_size": 2048, **SMALL},
            TOKENS,
            False,
        ),
        "electra": ("Electra", SMALL, TOKENS, True),
        "phi": ("Phi", LLM, TOKENS, False),
        "gemma": ("Gemma", {"num_key_value_heads": 1, "head_dim": 64, **LLM}, TOKENS, True),
        "beit": ("Beit", {"num_hidden_layers": 3}, IMAGE, True),
        "cvt": ("Cvt", {"depth": [1, 2, 3]}, IMAGE, False),
        "focalnet": ("FocalNet", {"depths": [1, 1, 2, 1]}, IMAGE, False),
        "swiftformer": ("SwiftFormer", {}, IMAGE, True),
    },
}


class FirstOutput(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


def export(path, prefix, settings, example, half):
    config = getattr(hf, f"{prefix}Config")(**settings)
    config.use_cache = False
    model = FirstOutput(getattr(hf, f"{prefix}Model")(config)).eval()
    with torch.no_grad():
        # Fresh biases are 0 and fresh gains 1, which exporters and compilers would drop.
        for parameter in model.parameters():
            parameter.add_(0.01 * torch.randn_like(parameter))
    if half:
        model = model.half()
        example = example.half() if example.is_floating_point() else example
    # Both exporters are in use, and they decompose operators differently.
    dynamo = not example.is_floating_point()
    torch.onnx.export(model, (example,), path, dynamo=dynamo, opset_version=18, verbose=False)


if __name__ == "__main__":
    torch.manual_seed(0)
    for group, models in SETS.items():
        folder = Path(sys.argv[1], group)
        folder.mkdir(parents=True, exist_ok=True)
        for name, recipe in models.items():
            if name in (sys.argv[2:] or models):
                export(str(folder / f"{name}.onnx"), *recipe)
                print(folder / f"{name}.onnx", flush=True)
