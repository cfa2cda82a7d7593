"""Writes a SentencePiece BPE model as a `tokenizer.json`.

transformers' own translation drops the dummy space before an indented first line, so its ids differ from the model's.
"""

import json

from nemo_fim.tokenizer.adapter import Tokenizer, backend_of, with_changes
from nemo_fim.tokenizer.huggingface import HuggingFaceBackend
from nemo_fim.tokenizer.probe import PROBE
from nemo_fim.tokenizer.sentencepiece import SentencePieceBackend


def as_tokenizer_json(tokenizer: Tokenizer) -> Tokenizer | None:
    """The same tokenizer on the `tokenizers` library. None if that gives other ids, as it does for a unigram model."""
    backend = backend_of(tokenizer)
    if not isinstance(backend, SentencePieceBackend) or not backend.merges_locally:
        return None
    pieces = backend.scored_pieces()
    ordinary = {piece: score for token, (piece, score) in enumerate(pieces) if token not in backend.special}
    merges = [
        [piece[:cut], piece[cut:]]
        for piece in sorted(ordinary, key=lambda piece: -ordinary[piece])
        for cut in range(1, len(piece))
        if piece[:cut] in ordinary and piece[cut:] in ordinary
    ]
    to_marks = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    to_spaces = {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}
    dummy_off = {"type": "Strip", "content": " ", "start": 1, "stop": 0}
    vocab = {piece: token for token, (piece, _score) in enumerate(pieces)}
    spec = {
        "version": "1.0",
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, to_marks]},
        "decoder": {"type": "Sequence", "decoders": [to_spaces, {"type": "ByteFallback"}, {"type": "Fuse"}, dummy_off]},
        "model": {"type": "BPE", "byte_fallback": True, "vocab": vocab, "merges": merges},
    }
    special = (pieces[token][0] for token in sorted(backend.special))
    translated = HuggingFaceBackend(json.dumps(spec)).with_special_tokens(special)
    if any(translated.encode(text) != backend.encode(text) for text in (PROBE, f"  {PROBE}")):
        return None
    if tokenizer.bos is not None:
        translated = HuggingFaceBackend(translated.for_saving(tokenizer.bos))
    return with_changes(tokenizer, backend=translated)
