"""Answers a question with a pretrained language model in 4 bits.

pip install 'tilewright[onnx]' onnxruntime-genai onnx-ir torch transformers
python -P -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct -p int4 -e cpu -o smollm2 \
    --extra_options hf_token=false
python examples/decoding/generate.py smollm2 "Why is the sky blue?"
"""

import argparse
import time
from itertools import islice, takewhile
from pathlib import Path

import numpy as np

import tilewright as tw


def generate(model, prompt):
    """The likeliest token, again and again. The session holds the cache, so each step is given only what is new."""
    session, new, length = model.session(), list(prompt), 0
    while True:
        length += len(new)
        logits = session(np.array([new], "int64"), np.ones((1, length), "int64"))
        new = [int(logits[0, -1].argmax())]
        yield new[0]


def main():
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path, help="as ONNX Runtime's model builder wrote it")
    parser.add_argument("question")
    parser.add_argument("--tokens", type=int, default=200, help="at most")
    args = parser.parse_args()
    tokenizer, model = AutoTokenizer.from_pretrained(args.folder), tw.load_model(args.folder / "model.onnx")
    chat = [{"role": "user", "content": args.question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    answer, shown, times = [], "", []
    for token in islice(takewhile(lambda token: token != tokenizer.eos_token_id, generate(model, prompt)), args.tokens):
        answer.append(token)
        times.append(time.perf_counter())
        text = tokenizer.decode(answer).rstrip("\N{REPLACEMENT CHARACTER}")  # a character may take several tokens
        print(text[len(shown) :], end="", flush=True)
        shown = text
    print(f"\n\n{1 / np.median(np.diff(times)):.0f} tokens a second" if len(times) > 2 else "")


if __name__ == "__main__":
    main()
