"""The score of every coalition of a short input, by transformers in float64 on the original checkpoints."""

import json

import torch
import transformers


def load_model(name, model_class):
    return transformers.AutoTokenizer.from_pretrained(name), model_class.from_pretrained(name).double().eval()


def list_token_masks(encoding):
    """Return [coalition, token]. Bit j of a coalition's index stands for word j."""
    words = list(zip(encoding.sequence_ids(), encoding.word_ids(), strict=True))
    distinct = list(dict.fromkeys(word for word in words if word[1] is not None))
    bits = [1 << distinct.index(word) if word in distinct else 0 for word in words]
    return torch.tensor([[coalition & bit == bit for bit in bits] for coalition in range(2 ** len(distinct))])


def compute_answer_table(prompt, answer):
    tokenizer, model = load_model("distilbert/distilgpt2", transformers.AutoModelForCausalLM)
    encoding, answer_ids = tokenizer(prompt), tokenizer(answer).input_ids
    for mask in list_token_masks(encoding):
        prompt_ids = torch.tensor(encoding.input_ids)[mask].tolist() or [tokenizer.bos_token_id]
        logits = model(torch.tensor([prompt_ids + answer_ids])).logits[0, len(prompt_ids) - 1 : -1]
        yield logits.log_softmax(dim=1)[range(len(answer_ids)), answer_ids].sum()


def compute_cosine_table(*texts):
    tokenizer, model = load_model("sentence-transformers/all-MiniLM-L6-v2", transformers.AutoModel)
    query, passage = (
        [model(encoding.input_ids[:, mask]).last_hidden_state.mean(dim=1) for mask in list_token_masks(encoding)]
        for encoding in (tokenizer(text, return_tensors="pt") for text in texts)
    )
    return [torch.cosine_similarity(first, second) for second in passage for first in query]


def compute_reranker_table(*texts):
    tokenizer, model = load_model(
        "cross-encoder/ms-marco-MiniLM-L6-v2", transformers.AutoModelForSequenceClassification
    )
    encoding = tokenizer(*texts, return_tensors="pt")
    for mask in list_token_masks(encoding):
        yield model(**{name: tensor[:, mask] for name, tensor in encoding.items()}).logits


def compute_token_table(*texts):
    name = "distilbert/distilbert-base-cased-distilled-squad"
    tokenizer, model = load_model(name, transformers.AutoModelForQuestionAnswering)
    encoding = tokenizer(*texts, return_tensors="pt")
    logits = model(torch.where(list_token_masks(encoding), encoding.input_ids, tokenizer.mask_token_id)).start_logits
    return logits[:, logits[-1].argmax()]


if __name__ == "__main__":
    from benchmarks.language_inputs import ANSWER, PAIR, PROMPT, QUESTION

    torch.set_grad_enabled(False)
    tables = {
        "answer": compute_answer_table(PROMPT, ANSWER),
        "cosine": compute_cosine_table(*PAIR),
        "reranker": compute_reranker_table(*PAIR),
        "token": compute_token_table(*QUESTION),
    }
    print(json.dumps({name: list(map(float, table)) for name, table in tables.items()}))
