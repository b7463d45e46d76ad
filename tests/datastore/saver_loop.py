"""A user's own accelerate loop: saver_loop.py MODEL OUT SAMPLES PADDING_SIDE EVEN_BATCHES."""

import sys

import torch
from accelerate import Accelerator, DataLoaderConfiguration

from datastore import Saver
from tests.models import sentences
from tests.reference import load

folder, out, samples, side, even = sys.argv[1:]
accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(even_batches=even == "True"))
model, tokenizer = load(folder)


def collate(texts):
    batch = tokenizer(texts, padding=True, padding_side=side, return_tensors="pt")
    return {**batch, "labels": batch.input_ids}


loader = torch.utils.data.DataLoader(sentences(int(samples)), batch_size=2, collate_fn=collate)
model, loader = accelerator.prepare(model, loader)
with torch.no_grad(), Saver(model, out, accelerator):
    for batch in loader:
        model(**batch)
accelerator.end_training()
