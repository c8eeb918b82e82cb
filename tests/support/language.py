"""A tiny transformer in the layouts that optimum exports, with a numpy reference and a byte-level tokenizer."""

import json

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from tests.support import brute_force
from tests.support.models import build_model, make_tensor_info, node, save_model

CORPUS = "the film was not bad. the plot was slow! Q: is it good? A: yes, very good. no\n"
END_TOKEN = "<|endoftext|>"
VOCABULARY_SIZE, WIDTH, POSITION_COUNT, TAGS = 320, 8, 64, ("O", "B-PER", "B-LOC")
RANDOM = np.random.default_rng(11)
WEIGHTS = {
    "words": RANDOM.normal(0, 1, (VOCABULARY_SIZE, WIDTH)),
    "position_table": RANDOM.normal(0, 0.5, (POSITION_COUNT, WIDTH)),
    **{f"{name}{layer}": RANDOM.normal(0, 0.4, (WIDTH, WIDTH)) for name in "qkv" for layer in range(2)},
    "vocabulary_head": RANDOM.normal(0, 1, (WIDTH, VOCABULARY_SIZE)),
    "tag_head": RANDOM.normal(0, 1, (WIDTH, len(TAGS))),
    "span_head": RANDOM.normal(0, 1, (WIDTH, 2)),
}


def create_tokenizer(use_regex=True):
    """Like GPT-2's, it adds no special token, and has neither a mask nor a pad token."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=use_regex)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"special_tokens": [END_TOKEN], "initial_alphabet": pre_tokenizers.ByteLevel.alphabet()}
    tokenizer.train_from_iterator([CORPUS], trainers.BpeTrainer(vocab_size=VOCABULARY_SIZE, **options))
    return tokenizer


TOKENIZER = create_tokenizer()


def encode_text(text):
    return TOKENIZER.encode(text).ids


def compute_hidden_states(ids, is_causal=False, embeddings=None):
    states = (WEIGHTS["words"][ids] if embeddings is None else embeddings) + WEIGHTS["position_table"][: len(ids)]
    for layer in range(2):
        query, key, value = (states @ WEIGHTS[f"{name}{layer}"] for name in "qkv")
        attention = np.exp(query @ key.T) * (np.tri(len(ids)) if is_causal else 1)
        states = np.tanh(states + attention / attention.sum(axis=1, keepdims=True) @ value)
    return states


def compute_log_probability(prompt_ids, answer_ids, embeddings=None):
    ids = [*(prompt_ids or [TOKENIZER.token_to_id(END_TOKEN)]), *answer_ids]
    logits = (compute_hidden_states(ids, True, embeddings) @ WEIGHTS["vocabulary_head"])[-len(answer_ids) - 1 : -1]
    return (logits[range(len(answer_ids)), answer_ids] - np.log(np.exp(logits).sum(axis=1))).sum()


def enumerate_values(compute_score, feature_count, method="shapley-taylor", order=2):
    synergies = brute_force.compute_synergies(compute_score, feature_count)
    return brute_force.distribute_synergies(synergies, method, order, feature_count)


def _list_attention_nodes(layer, has_cache, is_quantized):
    states, nodes = f"states{layer}", []
    if is_quantized:  # One scale for the whole batch, as in a dynamically quantised export.
        nodes.append(node("DynamicQuantizeLinear", [states], [f"{states}_{name}" for name in "isz"]))
        nodes.append(node("DequantizeLinear", [f"{states}_{name}" for name in "isz"], [states := f"{states}_rounded"]))
    for name in "qkv":
        nodes.append(node("MatMul", [states, f"{name}{layer}"], [f"{name}{layer}_flat"]))
        nodes.append(node("Unsqueeze", [f"{name}{layer}_flat", "axis1"], [f"{name}{layer}_new"]))
    key, value = (f"present.{layer}.{name}" for name in ("key", "value"))
    for name, present in (("k", key), ("v", value)):
        past = [present.replace("present", "past_key_values")] if has_cache else []
        nodes.append(node("Concat", [*past, f"{name}{layer}_new"], [present], axis=2))
    return [
        *nodes,
        node("Transpose", [key], [f"keys{layer}"], perm=[0, 1, 3, 2]),
        node("MatMul", [f"q{layer}_new", f"keys{layer}"], [f"products{layer}"]),
        node("Add", [f"products{layer}", "bias"], [f"masked{layer}"]),
        node("Softmax", [f"masked{layer}"], [f"attention{layer}"], axis=-1),
        node("MatMul", [f"attention{layer}", value], [f"mixed{layer}"]),
        node("Squeeze", [f"mixed{layer}", "axis1"], [f"update{layer}"]),
        node("Add", [states, f"update{layer}"], [f"sum{layer}"]),
        node("Tanh", [f"sum{layer}"], [f"states{layer + 1}"]),
    ]


def save_transformer(directory, task, has_cache=False, has_positions=True, is_quantized=False, length=None, files=None):
    """`task` is generation, embedding, tagging, answering or fill-mask. `files` maps further names to JSON."""
    nodes = [
        node("Shape", ["input_ids"], ["new_shape"]),
        node("Shape", ["attention_mask"], ["total_shape"]),
        node("Gather", ["new_shape", "one"], ["new_count"]),
        node("Gather", ["total_shape", "one"], ["total_count"]),
        node("Sub", ["total_count", "new_count"], ["past_count"]),
        node("Range", ["past_count", "total_count", "one"], ["query_indices"]),
        node("Range", ["zero", "total_count", "one"], ["key_indices"]),
        node("Unsqueeze", ["query_indices", "axis1"], ["query_column"]),
        node("LessOrEqual", ["key_indices", "query_column" if task == "generation" else "total_count"], ["is_visible"]),
        node("Unsqueeze", ["attention_mask", "axes12"], ["mask"]),
        node("Cast", ["mask"], ["is_token"], to=9),
        node("And", ["is_visible", "is_token"], ["is_attended"]),
        node("Where", ["is_attended", "no_bias", "large_bias"], ["bias"]),
        node("Gather", ["words", "input_ids"], ["word_vectors"]),
        node("Gather", ["position_table", "position_ids" if has_positions else "query_indices"], ["position_vectors"]),
        node("Add", ["word_vectors", "position_vectors"], ["states0"]),
        *(item for layer in range(2) for item in _list_attention_nodes(layer, has_cache, is_quantized)),
    ]
    if task == "embedding":
        nodes.append(node("Identity", ["states2"], ["last_hidden_state"]))
        outputs = [make_tensor_info("last_hidden_state", [None, length, WIDTH])]
    elif task == "answering":
        nodes.append(node("MatMul", ["states2", "span_head"], ["spans"]))
        nodes += [node("Gather", ["spans", i], [f"{n}_logits"], axis=2) for i, n in (("zero", "start"), ("one", "end"))]
        outputs = [make_tensor_info(name, [None, length]) for name in ("start_logits", "end_logits")]
    else:
        head = "tag_head" if task == "tagging" else "vocabulary_head"
        nodes.append(node("MatMul", ["states2", head], ["logits"]))
        outputs = [make_tensor_info("logits", [None, length, WEIGHTS[head].shape[1]])]
    names = ["input_ids", "attention_mask", *(["position_ids"] if has_positions else [])]
    inputs = [make_tensor_info(name, [None, length], np.int64) for name in names]
    for name in (f"{layer}.{part}" for layer in range(2) for part in ("key", "value") if has_cache):
        inputs.append(make_tensor_info(f"past_key_values.{name}", [None, 1, None, WIDTH]))
        outputs.append(make_tensor_info(f"present.{name}", [None, 1, None, WIDTH]))
    weights = {name: array.astype(np.float32) for name, array in WEIGHTS.items()}
    weights |= {"no_bias": np.float32(0), "large_bias": np.float32(-1e9), "zero": 0, "one": 1}
    weights |= {"axis1": [1], "axes12": [1, 2]}
    (directory / "onnx").mkdir(parents=True, exist_ok=True)
    save_model(build_model(nodes, inputs, outputs, weights), directory / "onnx/model.onnx")
    TOKENIZER.save(str(directory / "tokenizer.json"))
    special_tokens = dict.fromkeys(("bos_token", "unk_token"), END_TOKEN)
    config = {"architectures": ["BertForTokenClassification"], "id2label": dict(enumerate(TAGS))}
    defaults = {"tokenizer_config.json": special_tokens, **({"config.json": config} if task == "tagging" else {})}
    for name, content in (defaults | (files or {})).items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(content if isinstance(content, str) else json.dumps(content))
    return directory
