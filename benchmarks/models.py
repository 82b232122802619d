"""Tunes two pretrained models, checks their outputs against ONNX Runtime's, and races it end to end.

The weights come from Hugging Face into its cache. Each model gets `--time` in all, shared among the thread counts.
"""

import argparse
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from safetensors.numpy import load_file

import tilewright as tw
from tilewright.kernels.platform.cores import usable_cores
from tilewright.tasks.bench.models import compare_model
from tilewright.tasks.durations import parse_duration

TOLERANCE = 1e-4  # of the output's largest magnitude


def resnet18(folder):
    """The graph is written here as PyTorch exports it, with its batch norms not yet folded."""
    weights = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    nodes = []

    def node(operator, name, *inputs, **attributes):
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def conv_bn(x, conv, norm, stride=1):
        pad = weights[f"{conv}.weight"].shape[-1] // 2
        y = node("Conv", conv, x, f"{conv}.weight", strides=[stride] * 2, pads=[pad] * 4)
        statistics = (f"{norm}.{part}" for part in ("weight", "bias", "running_mean", "running_var"))
        return node("BatchNormalization", norm, y, *statistics)

    x = node("Relu", "act1", conv_bn("image", "conv1", "bn1", stride=2))
    x = node("MaxPool", "maxpool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{stage}.{number}" for stage in range(1, 5) for number in range(2)):
        halves = f"{block}.downsample.0.weight" in weights
        y = node("Relu", f"{block}.act1", conv_bn(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1))
        y = conv_bn(y, f"{block}.conv2", f"{block}.bn2")
        shortcut = conv_bn(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if halves else x
        x = node("Relu", f"{block}.act2", node("Add", f"{block}.add", y, shortcut))
    x = node("Flatten", "flatten", node("GlobalAveragePool", "global_pool", x))
    node("Gemm", "fc", x, "fc.weight", "fc.bias", transB=1)

    ends = {"image": [1, 3, 224, 224], "fc": [1, 1000]}
    image, logits = (helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ends[name]) for name in ends)
    constants = [numpy_helper.from_array(array, name) for name, array in weights.items() if array.ndim]
    graph = helper.make_graph(nodes, "resnet18", [image], [logits], constants)
    path = Path(folder) / "resnet18.onnx"
    onnx.save_model(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10), path)
    return path, {"image": np.random.default_rng(0).standard_normal(ends["image"], np.float32)}


def minilm(_folder):
    """128 tokens, of which the last 28 are padding."""
    mask = np.int64(np.arange(128) < 100)[None]
    tokens = np.random.default_rng(0).integers(1000, 30000, mask.shape) * mask
    inputs = {"input_ids": tokens, "attention_mask": mask, "token_type_ids": np.zeros_like(mask)}
    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"), inputs


MODELS = {"resnet18": resnet18, "minilm": minilm}


def measure(path, inputs, threads, tuning, racing, store):
    shapes = {name: array.shape for name, array in inputs.items()}
    if tuning:
        tw.tune(path, shapes=shapes, time=tuning, threads=threads, seed=0, store=store, direct=True)
    with warnings.catch_warnings(action="default" if tuning else "ignore", category=tw.UntunedWarning):
        model = tw.load_model(path, threads, store, shapes=shapes)
    return compare_model(model, path, inputs, threads, racing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)} (default: both)")
    parser.add_argument("--time", default="15m", help="of tuning for each model; 0 for none (default: 15m)")
    parser.add_argument(
        "--threads", type=int, nargs="+", default=sorted({1, usable_cores()}), help="default: 1 and all"
    )
    parser.add_argument("--race", type=float, default=8, help="seconds for each race (default: 8)")
    parser.add_argument("--layers", action="store_true", help="also print each model's table of layers")
    parser.add_argument("--store", help="keep the trials here (default: a temporary store)")
    args = parser.parse_args()
    if unknown := set(args.names) - set(MODELS):
        parser.error(f"there is no model {unknown.pop()}")
    tuning = 0 if args.time == "0" else parse_duration(args.time) / len(args.threads)
    print("| Model | Threads | Tuning (s) | Tilewright (ms) | ONNX Runtime (ms) | Speedup | Difference |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    results = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name in args.names or MODELS:
            path, inputs = MODELS[name](scratch)
            for threads in args.threads:
                result = measure(path, inputs, threads, tuning, args.race, args.store or Path(scratch) / "store")
                results[f"{name}, threads={threads}"] = result
                times = f"{result.seconds * 1e3:.2f} | {result.ort_seconds * 1e3:.2f}"
                verdict = f"{result.ort_seconds / result.seconds:.2f}× | {result.error:.1e}"
                print(f"| {name} | {threads} | {tuning:.0f} | {times} | {verdict} |", flush=True)
    for title, result in results.items() if args.layers else ():
        print(f"\n{title}\n{result.profile}")
    if wrong := [title for title, result in results.items() if not result.error <= TOLERANCE]:
        raise SystemExit(f"outputs differ from ONNX Runtime's by more than {TOLERANCE}: {'; '.join(wrong)}")


if __name__ == "__main__":
    main()
