"""Quantised models, made from the float ones by ONNX Runtime's own tools.

python benchmarks/quantized_networks.py MODEL ... [--folder DIR] only makes the files.
"""

import argparse
import logging
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import networks
import numpy as np

from tilewright.tasks.bench.peers import ORT, load_peer

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def picture(seed=0):
    """Noise with the spectrum of a photograph, which gives the layers ranges like a photograph's."""
    frequency = np.hypot(*np.ix_(np.fft.fftfreq(224), np.fft.rfftfreq(224))) + 1 / 224
    planes = np.fft.irfft2(np.fft.rfft2(networks.rng(seed).standard_normal((1, 3, 224, 224))) / frequency**1.2)
    return {"pixel_values": np.float32(planes / planes.std())}


def int8(name, form, path, activations="QUInt8"):
    """Weights are int8 with a scale for each channel."""
    load_peer(ORT)
    from onnxruntime import quantization as q
    from onnxruntime.quantization.shape_inference import quant_pre_process

    class Reader(q.CalibrationDataReader):
        batches = map(picture, range(1, 5))

        def get_next(self):
            return next(self.batches, None)

    logging.disable(logging.WARNING)
    quant_pre_process(networks.file_of(name, path.parent), path, skip_symbolic_shape=True)
    if form == "dynamic":
        q.quantize_dynamic(path, path, per_channel=True)
    else:
        q.quantize_static(
            path, path, Reader(), q.QuantFormat[form], per_channel=True, activation_type=q.QuantType[activations]
        )


def pretrained():
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(LANGUAGE_MODEL, allow_patterns=["*.json", "*.txt", "model.safetensors"]))


def language_model(precision, path):
    """A folder, from ONNX Runtime's model builder."""
    builder = [sys.executable, "-I", "-m", "onnxruntime_genai.models.builder", "-e", "cpu", "-p", precision]
    places = ["-i", pretrained(), "-o", path, "-c", path / "cache", "--extra_options", "hf_token=false"]
    done = subprocess.run([*builder, *places], env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"}, capture_output=True)
    if done.returncode:
        raise SystemExit(f"ONNX Runtime's model builder failed:\n{done.stderr.decode()[-2000:]}")


WRITERS = {  # with where the model is, in the folder
    "resnet50-qdq": ("resnet50-qdq.onnx", partial(int8, "resnet50", "QDQ")),
    "resnet50-signed": ("resnet50-signed.onnx", partial(int8, "resnet50", "QDQ", activations="QInt8")),
    "resnet50-qlinear": ("resnet50-qlinear.onnx", partial(int8, "resnet50", "QOperator")),
    "minilm-dynamic": ("minilm-dynamic.onnx", partial(int8, "minilm", "dynamic")),
    "smollm2-4bit": ("smollm2-4bit/model.onnx", partial(language_model, "int4")),
    "smollm2-float": ("smollm2-float/model.onnx", partial(language_model, "fp32")),
}


def file_of(name, folder):
    """Made on first use."""
    place, write = WRITERS[name]
    if not (path := Path(folder, Path(place).parts[0])).exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        write(unfinished := path.with_name(f"unfinished-{path.name}"))
        unfinished.rename(path)
    return Path(folder, place)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", metavar="MODEL", help=f"any of {', '.join(WRITERS)}")
    parser.add_argument("--folder", default=networks.FOLDER, help="where the models' files are kept")
    args = parser.parse_args()
    for name in args.names:
        print(file_of(name, args.folder), flush=True)
