import json

import pytest
import sentencepiece
import tokenizers
from sentencepiece import sentencepiece_model_pb2

from nemo_fim import load_tokenizer
from nemo_fim.formats.headers import encode_segments
from tests.support.code import short_files
from tests.support.published import FORMAT_OF, published
from tests.support.tokenizers import Kit
from tests.support.windows import check_contract, make_transform, windows

pytestmark = pytest.mark.real_tokenizers


def plain_encoder(folder):
    """The library's own encoder, with no dummy space, that reads the names of added tokens as text."""
    if not (folder / "tokenizer.json").exists():
        model = sentencepiece_model_pb2.ModelProto.FromString((folder / "tokenizer.model").read_bytes())
        model.normalizer_spec.add_dummy_prefix = False
        return sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString()).encode
    spec = json.loads((folder / "tokenizer.json").read_text()) | {"truncation": None, "padding": None}
    spec["added_tokens"] = [token for token in spec["added_tokens"] if not token["content"].startswith("<")]
    if folder.name == "codellama":
        spec |= {"pre_tokenizer": None, "normalizer": {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}}
    library = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return lambda text: library.encode(text, add_special_tokens=False).ids


@pytest.mark.parametrize("name", FORMAT_OF)
def test_a_published_tokenizer_keeps_the_contract_in_its_own_format(name):
    folder = published(name)
    tokenizer = load_tokenizer(folder)
    kit = Kit(folder, tokenizer, plain_encoder(folder), " " if name in ("codellama", "codestral") else "")
    tokens = {"eod": tokenizer.detokenize([tokenizer.eod])}
    spans = {"character": 2, "line": 1, "cursor": 1}
    transform = make_transform(kit, format=FORMAT_OF[name], extra_tokens=tokens, rate=1, spans=spans)
    codec = transform.vocabulary.codec
    documents = [[*encode_segments(codec, [text], False), tokenizer.eod] for text in short_files()]
    examples = 0
    for length in (33, 400):
        for excerpts in windows(documents, length):
            sample = transform(excerpts, length)
            check_contract(kit, transform, excerpts, sample, length)
            examples += len(sample.examples)
    assert codec.can_splice
    assert examples > 700
