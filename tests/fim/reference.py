"""The transform on plain text, for character spans in StarCoder's format. It decodes and encodes everything."""

import itertools


def reference_sample(kit, excerpts, length, draws, rate, spm_rate):
    """Each excerpt is of one document, and starts between two characters."""
    sample, has_example = [], False
    for excerpt in excerpts:
        ids, room = excerpt.stored[excerpt.start : excerpt.stop].tolist(), length - len(sample)
        example = None
        if draws.for_document(excerpt.place, 0) < rate:
            example, is_whole = reference_example(kit, excerpt, ids, room, draws, spm_rate)
        if example:
            sample, has_example = sample + example, True
            if not is_whole:
                break
        elif has_example and len(ids) > room:
            return sample + whole_characters(kit, ids[:room])
        else:
            sample += ids
    return sample


def reference_example(kit, excerpt, ids, room, draws, spm_rate):
    """The example's ids, or None if it has no room, and whether it reaches its document's end."""
    P, S, M, EOD = map(kit.id, ("<fim_prefix>", "<fim_suffix>", "<fim_middle>", "<|endoftext|>"))
    is_whole = ids[-1] == EOD
    kept = ids[:-1] if is_whole else ids
    excess = len(kept) + 4 - room
    attempts, middle_stop = itertools.count(), None
    while True:
        if excess > 0:
            kept, is_whole = kept[: max(len(kept) - excess, 0)], False
        kept = whole_characters(kit, kept)
        if not (text := kit.text(kept)):
            return None, False
        if middle_stop is None or middle_stop >= len(text):
            drawn = draws.for_cuts(excerpt.place, excerpt.start, next(attempts))
            middle_start, middle_stop = sorted(int(draw * (len(text) + 1)) for draw in (drawn.first, drawn.second))
        prefix, middle, suffix = map(
            kit.plain, (text[:middle_start], text[middle_start:middle_stop], text[middle_stop:])
        )
        if drawn.layout < spm_rate:
            example = [P, S, *suffix, M, *prefix, *middle, EOD]
        else:
            example = [P, *prefix, S, *suffix, M, *middle, EOD]
        if (excess := len(example) - room) <= 0:
            return example, is_whole


def whole_characters(kit, ids):
    while "\N{REPLACEMENT CHARACTER}" in kit.text(ids):
        ids = ids[:-1]
    return ids
