"""Answers by the plainest route: one unbatched forward pass per window, and brute-force search in float64."""

import json

import numpy as np
import torch
import transformers

LAST_MLP = {
    "gpt2": "transformer.h.1.mlp",
    "gpt_neox": "gpt_neox.layers.1.mlp",
    "opt": "model.decoder.layers.1.fc1",
    "bloom": "transformer.h.1.mlp",
    "t5": "decoder.block.1.layer.2.DenseReluDense",
    "bart": "model.decoder.layers.1.fc1",
    "marian": "model.decoder.layers.1.fc1",
}


def write_jsonl(path, records):
    rows = ({"text": record} if isinstance(record, str) else record for record in records)
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def load(folder):
    pairs = transformers.AutoConfig.from_pretrained(folder).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if pairs else transformers.AutoModelForCausalLM
    return kind.from_pretrained(folder).eval(), transformers.AutoTokenizer.from_pretrained(folder)


@torch.no_grad()
def forward(model, ids, labels=None, final=False):
    """The keys and log-probabilities at every position of one sequence."""
    caught = []
    mlp = model.get_submodule(LAST_MLP.get(model.config.model_type, "model.layers.1.mlp"))
    more = {} if labels is None else {"labels": torch.tensor([labels])}
    with mlp.register_forward_pre_hook(lambda _, args: caught.append(args[0])):
        outputs = model(torch.tensor([ids]), output_hidden_states=final, **more)
    keys = outputs.hidden_states[-1] if final else caught[0]
    return keys.reshape(-1, keys.shape[-1]).numpy(), outputs.logits[0].double().log_softmax(-1).numpy()


def contexts(ids, context, stride, bos):
    """What the model has read when it predicts each token after the first."""
    stride = min(stride, context - 1) if bos is not None else stride
    seen = {}
    for i in range(0, len(ids), stride):
        start = max(i + stride - context, 0)
        window = ids[start : i + stride]
        if bos is not None:
            window[0] = bos
        # A window can predict one token past its end, which the next keeps only if it could not itself.
        for value in range(max(i, 1), min(i + stride + 1, len(ids))):
            read = window[: value - start]
            if len(read) > (bos is not None and start > 0):
                seen[value] = read
    return [seen[value] for value in range(1, len(ids))]


def text_rows(folder, texts, context, stride, final=False):
    """Keys, values and the model's log-probability of each value, for documents of running text."""
    model, tokenizer = load(folder)
    keys, values, log_probs = [], [], []
    for text in texts:
        ids = tokenizer(text).input_ids
        bos = ids[0] if ids[0] == tokenizer.bos_token_id else None
        reads, passes = contexts(ids, context, stride, bos), {}
        for position, read in reversed(list(enumerate(reads, 1))):  # the longest read of a window comes first
            if position - len(read) not in passes:
                passes[position - len(read)] = forward(model, read, final=final)
        for position, read in enumerate(reads, 1):
            window_keys, window_log_probs = passes[position - len(read)]
            keys.append(window_keys[len(read) - 1])
            values.append(ids[position])
            log_probs.append(window_log_probs[len(read) - 1, ids[position]])
    return np.array(keys), np.array(values), np.array(log_probs)


def neighbour_shares(queries, keys, k, temperature, metric="l2", skip_own=False):
    """(n, k) row numbers and their softmax(-distance / temperature)."""
    queries, keys = queries.astype(np.float64), keys.astype(np.float64)
    distances = -queries @ keys.T
    if metric == "l2":
        distances = 2 * distances + (queries**2).sum(1)[:, None] + (keys**2).sum(1)
    if skip_own:
        np.fill_diagonal(distances, np.inf)
    rows = np.argsort(distances, axis=1, kind="stable")[:, :k]
    nearest = np.take_along_axis(distances, rows, 1)
    weights = np.exp((nearest[:, :1] - nearest) / temperature)
    return rows, weights / weights.sum(1, keepdims=True)


def assert_same_keys(stored, expected):
    np.testing.assert_allclose(stored.astype(np.float32), expected, rtol=2e-3, atol=2e-3)
