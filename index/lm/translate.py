"""Translate the sources of a corpus of pairs, with and without the store, and score both."""

from collections.abc import Sequence
from contextlib import nullcontext

from datastore.model import LoadedModel
from datastore.progress import progress
from datastore.ranks import Ranks
from index.lm.augmented import Augmented
from index.lm.generate import continue_prompts, decode_after, encode_prompt, room_after
from index.lm.model import KnnLM

BATCH_SEQUENCES = {"cpu": 64, "cuda": 256}


def translation_scores(
    pairs: Sequence[tuple[str, str]], loaded: LoadedModel, augmented: Augmented, beams: int, ranks: Ranks
) -> dict[str, float]:
    """BLEU and chrF of each side, on the main rank. pairs: (source, reference)."""
    import sacrebleu

    # Sorted by length, so that a batch ends together. Corpus scores do not depend on the order.
    examples = sorted(
        ((encode_prompt(loaded, source), target) for source, target in pairs), key=lambda e: len(e[0])
    )
    size = max(1, BATCH_SEQUENCES[ranks.device.type] // beams)
    batches = ranks.share([examples[start : start + size] for start in range(0, len(examples), size)])
    outputs: dict[str, list[tuple[str, str]]] = {"base": [], "knn": []}
    count = 2 * sum(map(len, batches))
    with (
        augmented.searcher.shared_by(ranks),
        progress("Translating", count, "sentences", show=ranks.is_main) as bar,
    ):
        for side, mixing in (("base", nullcontext()), ("knn", KnnLM(loaded.model, augmented))):
            with mixing:
                for batch in batches:
                    prompts, references = zip(*batch, strict=True)
                    outputs[side] += zip(_translate(loaded, prompts, beams), references, strict=True)
                    bar.update(len(batch))
    scores = {}
    if gathered := ranks.gather(outputs):
        for side in outputs:
            texts, references = zip(*(pair for rank in gathered for pair in rank[side]), strict=True)
            scores[f"{side}_bleu"] = sacrebleu.corpus_bleu(texts, [references]).score
            scores[f"{side}_chrf"] = sacrebleu.corpus_chrf(texts, [references]).score
    return scores


def _translate(loaded: LoadedModel, prompts: Sequence[list[int]], beams: int) -> list[str]:
    generous = 3 * len(prompts[-1]) + 16
    limit = min(generous, room_after(loaded, prompts[-1]) or generous)
    outputs = continue_prompts(loaded, prompts, limit, num_beams=beams)
    return [decode_after(loaded, prompt, ids).strip() for prompt, ids in zip(prompts, outputs, strict=True)]
