"""llama.cpp with SmolLM2-135M in Q4_0, as a peer for `decoding.py`.

It has a virtual environment of its own, in which pip compiles it for this processor. `install` and
`timed` run this script there. Its settings are the defaults, so it keeps its cache in float16 and
computes the logits of a prompt's last token only.
"""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
import venv
from pathlib import Path

import numpy as np

FOLDER = Path(os.environ.get("FISSILE_LLAMA", Path.home() / ".cache" / "fissile-llama"))
PYTHON = FOLDER / "venv" / ("Scripts" if os.name == "nt" else "bin") / "python"
PACKAGES = ("llama-cpp-python==0.3.38", "gguf==0.19.0", "huggingface_hub", "safetensors")
REPOSITORY, MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", FOLDER / "smollm2-q4_0.gguf"


def install():
    if not MODEL.exists():
        venv.create(FOLDER / "venv", with_pip=True)
        command = [PYTHON, "-m", "pip", "install", "--no-binary=llama-cpp-python", *PACKAGES]
        subprocess.run(command, stdout=sys.stderr, check=True)
        subprocess.run([PYTHON, __file__], stdout=sys.stderr, check=True)


def timed(threads, tokens, prompts):
    """The seconds of each call, for prompts of these lengths and so many `tokens` after each."""
    command = [PYTHON, __file__, *map(str, (threads, tokens, *prompts))]
    return json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)


def write_floats(path):
    """Writes the published weights as GGUF, with no tokenizer."""
    import gguf
    from huggingface_hub import hf_hub_download
    from safetensors import deserialize

    config = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())
    layers, writer = config["num_hidden_layers"], gguf.GGUFWriter(path, "llama")
    writer.add_block_count(layers)
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    half_head = config["hidden_size"] // config["num_attention_heads"] // 2
    stored = Path(hf_hub_download(REPOSITORY, "model.safetensors")).read_bytes()
    for name, tensor in deserialize(stored):
        bfloat16 = np.frombuffer(tensor["data"], np.uint16)
        weights = (bfloat16.astype(np.uint32) << 16).view(np.float32)
        if "q_proj" in name or "k_proj" in name:  # llama.cpp rotates neighbours, and not halves
            weights = weights.reshape(-1, 2, half_head, config["hidden_size"]).swapaxes(1, 2)
        writer.add_tensor(names.get_name(name, (".weight",)), weights.reshape(tensor["shape"]))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize():
    """The embedding gets 4 bits too, as it has in the ONNX file. By default it would get 8."""
    import llama_cpp as llama

    floats, settings = FOLDER / "floats.gguf", llama.llama_model_quantize_default_params()
    write_floats(floats)
    settings.ftype, settings.pure = llama.LLAMA_FTYPE_MOSTLY_Q4_0, True
    if llama.llama_model_quantize(bytes(floats), bytes(MODEL), settings):
        sys.exit("error: llama.cpp could not quantise the model")
    floats.unlink()


def generate(threads, tokens, prompts):
    """Decodes greedily after each prompt. Yields each token, with the seconds of its call."""
    import llama_cpp as llama

    llama.set_verbose(False)
    llama.llama_backend_init()
    model = llama.llama_model_load_from_file(bytes(MODEL), llama.llama_model_default_params())
    settings = llama.llama_context_default_params()
    settings.n_ctx = settings.n_batch = max(map(len, prompts)) + tokens
    settings.n_threads = settings.n_threads_batch = threads
    context = llama.llama_init_from_model(model, settings)
    vocabulary = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    for new in prompts:
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        for _ in range(1 + tokens):
            ids, began = (llama.llama_token * len(new))(*new), time.perf_counter()
            if llama.llama_decode(context, llama.llama_batch_get_one(ids, len(new))):
                sys.exit("error: llama.cpp could not decode")
            logits = llama.llama_get_logits_ith(context, -1)
            seconds = time.perf_counter() - began
            new = [int(np.ctypeslib.as_array(logits, (vocabulary,)).argmax())]
            yield new[0], seconds


def measure(threads, tokens, *lengths):
    random = np.random.default_rng(0)
    prompts = [random.integers(1000, 20000, length).tolist() for length in lengths]
    print(json.dumps([seconds for _, seconds in generate(threads, tokens, prompts)]))


if __name__ == "__main__":
    if sys.argv[1:]:
        measure(*map(int, sys.argv[1:]))
    else:
        quantize()
