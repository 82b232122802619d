"""The models that the benchmarks run, as their users would get them: downloaded, or from PyTorch's default exporter.

python benchmarks/networks.py [MODEL ...] [--folder DIR] only makes the files. Weights come from Hugging Face, except
that the MobileNet, the U-Net and the LSTM have seeded random ones.
"""

import argparse
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "build" / "models"
rng = np.random.default_rng


def floats(*shape):
    return rng(0).standard_normal(shape, np.float32)


def tokens(batch, length):
    return rng(0).integers(1000, 30000, (batch, length))


def image(side, batch=1):
    return {"pixel_values": floats(batch, 3, side, side)}


def sentence(length=128, batch=1):
    """The last fifth is padding."""
    mask = np.int64(np.arange(length) <= 0.8 * length)[None].repeat(batch, 0)
    return {"input_ids": tokens(batch, length) * mask, "attention_mask": mask, "token_type_ids": 0 * mask}


def prompt(length=128, batch=1):
    return {"input_ids": tokens(batch, length), "attention_mask": np.ones((batch, length), np.int64)}


def speech(batch=1):
    return {"input_features": floats(batch, 80, 3000)}


def transcript(length=32, batch=1):
    return {"input_ids": tokens(batch, length), "encoder_hidden_states": floats(batch, 1500, 384)}


def series(length=100, batch=1):
    return {"x": floats(batch, length, 128)}


def export(path, module, forward, inputs, outputs, lengths=()):
    """`forward` takes the module and the inputs. The batch is dynamic, and so is axis 1 of the `lengths`."""
    import torch

    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.module = module

        def forward(self, *arrays):
            return forward(self.module, *arrays)

    batch, length = torch.export.Dim("batch"), torch.export.Dim("sequence", max=448)
    dynamic = tuple({0: batch} | ({1: length} if name in lengths else {}) for name in inputs)
    names = {"input_names": list(inputs), "output_names": outputs, "dynamic_shapes": (dynamic,)}
    examples = tuple(map(torch.from_numpy, inputs.values()))
    torch.onnx.export(Wrapper().eval(), examples, path, external_data=False, verbose=False, **names)


def classifier(name, path):
    from transformers import AutoModelForImageClassification

    model = AutoModelForImageClassification.from_pretrained(name)
    export(path, model, lambda model, x: model(x).logits, image(224, 2), ["logits"])


def minilm(path):
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), path)


def distilgpt2(path):
    from transformers import AutoModelForCausalLM

    def logits(model, ids, mask):
        return model(ids, attention_mask=mask, use_cache=False).logits

    model, inputs = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2"), prompt(16, 2)
    export(path, model, logits, inputs, ["logits"], lengths=inputs)


def whisper():
    from transformers import WhisperForConditionalGeneration

    return WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")


def whisper_encoder(path):
    export(path, whisper().model.encoder, lambda model, x: model(x)[0], speech(2), ["last_hidden_state"])


def whisper_decoder(path):
    def logits(model, ids, heard):
        return model.proj_out(model.model.decoder(ids, encoder_hidden_states=heard, use_cache=False)[0])

    export(path, whisper(), logits, transcript(8, 2), ["logits"], lengths=["input_ids"])


def detr(path):
    """On the library's own ResNet, since the one that the weights are named for needs timm and torchvision."""
    from transformers import DetrConfig, DetrForObjectDetection, ResNetConfig

    def boxes(model, x):
        return (found := model(x)).logits, found.pred_boxes

    names = {
        r"model\.conv1": "model.embedder.embedder.convolution",
        r"model\.bn1": "model.embedder.embedder.normalization",
    }
    for stage in range(4):
        for block in range(6):
            old, new = rf"layer{stage + 1}\.{block}\.", f"encoder.stages.{stage}.layers.{block}."
            for number, (short, kind) in enumerate((("conv", "convolution"), ("bn", "normalization"))):
                names |= {f"{old}{short}{n + 1}": f"{new}layer.{n}.{kind}" for n in range(3)}
                names[rf"{old}downsample\.{number}"] = f"{new}shortcut.{kind}"
    config = DetrConfig(backbone_config=ResNetConfig(out_features=["stage4"]), num_labels=91)
    model, found = DetrForObjectDetection.from_pretrained(
        "facebook/detr-resnet-50", config=config, key_mapping=names, output_loading_info=True
    )
    assert not found["missing_keys"], found["missing_keys"]
    export(path, model, boxes, image(512, 2), ["logits", "pred_boxes"])


def calibrated(model, x):
    """With the statistics that its batch norms see, so that random weights give outputs of an ordinary size."""
    import torch

    for norm in model.modules():
        if isinstance(norm, torch.nn.BatchNorm2d):
            norm.momentum = 1.0
    with torch.no_grad():
        model.train()(torch.from_numpy(x))
    return model


def mobilenet(path):
    import torch
    from transformers import MobileNetV2Config, MobileNetV2ForImageClassification

    torch.manual_seed(0)
    model = MobileNetV2ForImageClassification(MobileNetV2Config(num_labels=1000, tf_padding=False))
    export(path, calibrated(model, floats(4, 3, 224, 224)), lambda m, x: m(x).logits, image(224, 2), ["logits"])


def unet(path):
    import torch
    from torch import nn

    def block(given, made):
        steps = ((nn.Conv2d(n, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU()) for n in (given, made))
        return nn.Sequential(*(layer for step in steps for layer in step))

    class Level(nn.Module):
        def __init__(self, given, made, below):
            super().__init__()
            self.down, self.up = block(given, made), block(2 * made, made)
            inner = Level(made, 2 * made, below - 1) if below else block(made, 2 * made)
            self.below = nn.Sequential(nn.MaxPool2d(2), inner, nn.ConvTranspose2d(2 * made, made, 2, stride=2))

        def forward(self, x):
            return self.up(torch.cat([skip := self.down(x), self.below(skip)], 1))

    torch.manual_seed(0)
    model = calibrated(nn.Sequential(Level(3, 32, 3), nn.Conv2d(32, 2, 1)), floats(2, 3, 64, 64))
    export(path, model, lambda model, x: model(x), image(256, 2), ["mask"])


def lstm(path):
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.ModuleList([nn.LSTM(128, 256, 2, batch_first=True), nn.Linear(256, 64)])
    export(path, model, lambda model, x: model[1](model[0](x)[0]), series(100, 2), ["y"])


@dataclass(frozen=True)
class Network:
    write: Callable[[Path], None]
    inputs: Callable[..., dict]


NETWORKS = {
    "resnet50": Network(partial(classifier, "microsoft/resnet-50"), partial(image, 224)),
    "vit": Network(partial(classifier, "google/vit-base-patch16-224"), partial(image, 224)),
    "minilm": Network(minilm, sentence),
    "distilgpt2": Network(distilgpt2, prompt),
    "whisper_encoder": Network(whisper_encoder, speech),
    "whisper_decoder": Network(whisper_decoder, transcript),
    "detr": Network(detr, partial(image, 512)),
    "mobilenet": Network(mobilenet, partial(image, 224)),
    "unet": Network(unet, partial(image, 256)),
    "lstm": Network(lstm, series),
}


def file_of(name, folder):
    """Made on first use."""
    path = Path(folder) / f"{name}.onnx"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        NETWORKS[name].write(unfinished := path.with_suffix(".unfinished"))
        unfinished.rename(path)
    return path


def add_arguments(parser, default=tuple(NETWORKS)):
    def known(name):
        return name if name in NETWORKS else parser.error(f"there is no model {name}")

    names = f"any of {', '.join(NETWORKS)} (default: {'all' if len(default) == len(NETWORKS) else ', '.join(default)})"
    parser.add_argument("names", nargs="*", type=known, default=default, metavar="MODEL", help=names)
    parser.add_argument("--folder", default=FOLDER, help="where the models' files are kept (default: build/models)")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser)
    args = parser.parse_args()
    for name in args.names:
        print(file_of(name, args.folder), flush=True)
