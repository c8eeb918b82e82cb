"""A tiny image model and a tiny text model, each with a numpy reference implementation."""

import numpy as np
from PIL import Image
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from tests.support.models import build_model, make_tensor_info, node, save_model

RANDOM = np.random.default_rng(7)
KERNELS, DENSE_WEIGHTS = RANDOM.normal(0, 0.4, (5, 3, 2, 2)), RANDOM.normal(0, 0.3, (5 * 4 * 6, 3))
SIZE = (8, 12)


def save_image_model(path, layout="chw", shape=None, dtype=np.float32):
    """2 × 2 patches, tanh, a dense layer, tanh: three scores of an 8 × 12 image."""
    nodes = [
        node("Cast", ["image"], ["floats"], to=1),
        node("Identity", ["floats"], ["chw"])
        if layout == "chw"
        else node("Transpose", ["floats"], ["chw"], perm=[0, 3, 1, 2]),
        node("Conv", ["chw", "kernels"], ["maps"], strides=[2, 2]),
        node("Tanh", ["maps"], ["active"]),
        node("Flatten", ["active"], ["flat"]),
        node("MatMul", ["flat", "head"], ["sums"]),
        node("Tanh", ["sums"], ["logits"]),
    ]
    shape = shape or ((3, *SIZE) if layout == "chw" else (*SIZE, 3))
    kernels = KERNELS / (255 if dtype == np.uint8 else 1)
    weights = {"kernels": kernels.astype(np.float32), "head": DENSE_WEIGHTS.astype(np.float32)}
    inputs = [make_tensor_info("image", [None, *shape], dtype)]
    return save_model(build_model(nodes, inputs, [make_tensor_info("logits", [None, 3])], weights), path)


def compute_image_scores(hwc):
    patches = hwc.reshape(4, 2, 6, 2, 3)
    return np.tanh(np.tanh(np.einsum("yaxbc,kcab->kyx", patches, KERNELS)).ravel() @ DENSE_WEIGHTS)


def save_random_image(path, seed=0, size=SIZE):
    """Save an image of random colors, and return its pixels [height, width, 3]."""
    pixels = np.random.default_rng(seed).integers(1, 255, (*size, 3), np.uint8)
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return pixels


VOCABULARY = "[PAD] [UNK] [CLS] [SEP] [MASK] the film was not bad good un ##like ##ly , . ' t don".split()  # noqa: SIM905
PAD, UNK, CLS, SEP, MASK = range(5)
POSITION_COUNT = 24
WORD_EMBEDDINGS, POSITION_EMBEDDINGS, TYPE_EMBEDDINGS = (
    RANDOM.normal(0, 0.7, (count, 6)) for count in (len(VOCABULARY), POSITION_COUNT, 2)
)
READOUT = RANDOM.normal(0, 0.4, (6, 2))


def save_tokenizer(path, truncation=None):
    tokenizer = Tokenizer(models.WordPiece({word: index for index, word in enumerate(VOCABULARY)}, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.BertNormalizer(), pre_tokenizers.BertPreTokenizer()
    tokenizer.post_processor = processors.BertProcessing(("[SEP]", SEP), ("[CLS]", CLS))
    if truncation:
        tokenizer.enable_truncation(truncation)
        tokenizer.enable_padding(length=truncation)
    tokenizer.save(str(path))
    return str(path)


def save_text_model(path, length=None, masked=True, reads_ids=False):
    """tanh of the embeddings of each word, position and type; their sum; a dense layer; tanh: two scores."""
    nodes = [
        node("Gather", ["words", "input_ids"], ["word_vectors"]),
        node("Shape", ["input_ids"], ["shape"]),
        node("Gather", ["shape", "one"], ["count"]),
        node("Range", ["zero", "count", "one"], ["positions"]),
        node("Gather", ["position_embeddings", "positions"], ["position_vectors"]),
        node("Gather", ["types", "token_type_ids"], ["type_vectors"]),
        node("Add", ["word_vectors", "position_vectors"], ["partial_sum"]),
        node("Add", ["partial_sum", "type_vectors"], ["embedded"]),
        node("Tanh", ["embedded"], ["active"]),
        node("Cast", ["input_ids" if reads_ids else "attention_mask"], ["weight"], to=1),
        node("Unsqueeze", ["weight", "last"], ["column"]),
        node("Mul", ["active", "column"], ["masked"]),
        node("ReduceSum", ["masked" if masked else "active", "middle"], ["pooled"], keepdims=0),
        node("MatMul", ["pooled", "readout"], ["sums"]),
        node("Tanh", ["sums"], ["logits"]),
    ]
    floats = {
        "words": WORD_EMBEDDINGS,
        "position_embeddings": POSITION_EMBEDDINGS,
        "types": TYPE_EMBEDDINGS,
        "readout": READOUT,
    }
    weights = {name: array.astype(np.float32) for name, array in floats.items()}
    weights |= {"zero": 0, "one": 1, "middle": [1], "last": [2]}
    names = ("input_ids", "attention_mask", "token_type_ids")
    inputs = [make_tensor_info(name, [None, length], np.int64) for name in names]
    return save_model(build_model(nodes, inputs, [make_tensor_info("logits", [None, 2])], weights), path)


def compute_text_scores(embeddings, types=0):
    active = np.tanh(embeddings + POSITION_EMBEDDINGS[: len(embeddings)] + TYPE_EMBEDDINGS[types])
    return np.tanh(active.sum(axis=0) @ READOUT)


def compute_integrated_gradients(score, start, end, masks):
    """Return one value per element mask, by Gauss-Legendre quadrature and complex-step differentiation."""
    nodes, weights = np.polynomial.legendre.leggauss(48)
    direction = end - start
    return [
        sum(
            w / 2 * score(start + (t + 1) / 2 * direction + 1e-20j * mask * direction).imag
            for t, w in zip(nodes, weights, strict=True)
        )
        * 1e20
        for mask in masks
    ]
