"""Small real tokenizers of each kind, each with an encoder of plain text that owes nothing to nemo_fim."""

import io
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import sentencepiece
from sentencepiece import sentencepiece_model_pb2
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, trainers

from nemo_fim import load_tokenizer
from nemo_fim.formats.presets import FORMATS, required_tokens
from nemo_fim.tokenizer.loading import STARCODER_SPECIALS
from tests.support.code import AWKWARD, library_files

SPECIALS = list(
    dict.fromkeys([*STARCODER_SPECIALS, "<s>", *(name for each in FORMATS.values() for name in required_tokens(each))])
)
QWEN_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PATTERNS = {
    "qwen": QWEN_PATTERN,
    "llama3": QWEN_PATTERN.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    "strings": r'"[^"\n]*"|\w+|\s+|.',  # reaches far, so it has no seams
}
KINDS = ("starcoder", "qwen", "llama3", "strings", "llama2", "metaspace", "sentencepiece", "unigram")


@dataclass
class Kit:
    path: Path
    tokenizer: object
    plain: Callable
    """Text to ids: no dummy space, no special tokens."""

    dummy: str = ""

    def id(self, name):
        return self.tokenizer.token_id(name)

    def document(self, *segments):
        """Names of special tokens become those tokens; other text stays text."""
        ids = []
        for number, segment in enumerate(segments):
            if segment in SPECIALS:
                ids.append(self.id(segment))
            else:
                opens = number == 0 or segments[:number] == ("<s>",)
                adds_dummy = opens and not (self.path.name == "metaspace" and segment.startswith(" "))
                ids += self.plain(self.dummy + segment if adds_dummy else segment)
        return [*ids, self.tokenizer.eod]

    def text(self, ids):
        return self.tokenizer.detokenize(ids)


def make_kit(kind, folder):
    folder.mkdir()
    texts = [text[:6000] for text in library_files()[:70]] + [AWKWARD.split("s = ")[0]] * 3
    settings = {"eos_token": "<|endoftext|>", "bos_token": "<s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    if kind in ("sentencepiece", "unigram"):
        plain = _train_sentencepiece(kind, texts, folder)
    elif kind in ("llama2", "metaspace"):
        plain = _train_without_pre_tokenizer(kind, texts, folder)
    else:
        plain = _train_byte_level(kind, texts, folder)
    return Kit(folder, load_tokenizer(folder), plain, "" if kind in ("starcoder", *PATTERNS) else " ")


def _plain_copy(tokenizer):
    copy = Tokenizer.from_str(tokenizer.to_str())
    return lambda text: copy.encode(text).ids


def _train_byte_level(kind, texts, folder):
    tokenizer = Tokenizer(models.BPE())
    first = (
        pre_tokenizers.Digits(True) if kind == "starcoder" else pre_tokenizers.Split(Regex(PATTERNS[kind]), "isolated")
    )
    byte_level = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "starcoder")
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([first, byte_level]), decoders.ByteLevel()
    if kind == "qwen":
        tokenizer.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        texts, trainers.BpeTrainer(vocab_size=2000, initial_alphabet=alphabet, show_progress=False)
    )
    plain = _plain_copy(tokenizer)
    if kind == "qwen":  # Qwen's sentinels are added tokens that are not marked special
        tokenizer.add_special_tokens(SPECIALS[:1])
        tokenizer.add_tokens(SPECIALS[1:])
        tokenizer.add_special_tokens(["<s>"])
    else:
        tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return plain


def _train_without_pre_tokenizer(kind, texts, folder):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Split(Regex(r"▁*[^▁\n]+|▁+|\n"), "isolated")
    trainer = trainers.BpeTrainer(vocab_size=1500, limit_alphabet=100, show_progress=False)
    trained.train_from_iterator([text.replace(" ", "▁") for text in texts], trainer)
    model = json.loads(trained.to_str())["model"]
    vocab = model["vocab"] | {f"<0x{byte:02X}>": len(model["vocab"]) + byte for byte in range(256)}
    tokenizer = Tokenizer(models.BPE(vocab, [tuple(pair) for pair in model["merges"]], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    plain = _plain_copy(tokenizer)
    if kind == "llama2":
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        tokenizer.normalizer = None
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()])
    tokenizer.add_special_tokens(SPECIALS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return plain


def _train_sentencepiece(kind, texts, folder):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_writer=model,
        model_type="bpe" if kind == "sentencepiece" else "unigram",
        vocab_size=1500,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        eos_piece="<|endoftext|>",
        control_symbols=[name for name in SPECIALS if name not in ("<s>", "<|endoftext|>")],
        num_threads=1,
        minloglevel=2,
    )
    (folder / "tokenizer.model").write_bytes(model.getvalue())
    proto = sentencepiece_model_pb2.ModelProto.FromString(model.getvalue())
    proto.normalizer_spec.add_dummy_prefix = False
    return sentencepiece.SentencePieceProcessor(model_proto=proto.SerializeToString()).encode
