"""Text into ids and back, compared with transformers."""

import base64
import itertools
import json
import shutil

import model_files
import numpy as np
import pytest
import tokenizer_files
import tokenizers
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizer_files import dictate

import linattn
from linattn.models.files.tokenizer_kinds import SCHEMES
from linattn.models.text.answer import AnswerText

pytestmark = pytest.mark.quick

KINDS = ["bytes", "pieces", "legacy-pieces", "bytes.gguf", "legacy-pieces.gguf"]
PARTS = [*tokenizer_files.WORDS, " ", " ", " the", "\n", "漢", "字", "🙂", "é", "\U0010fffd", "<|im_start|>"]
texts = st.lists(st.sampled_from(PARTS), min_size=1, max_size=12).map("".join)


@pytest.fixture(scope="module")
def pairs(tmp_path_factory):
    """Each kind's model, and transformers' tokenizer."""
    found = {}
    for kind in KINDS:
        folder = tmp_path_factory.mktemp("text")
        theirs = tokenizer_files.save_folder(kind.removesuffix(".gguf"), folder)
        if kind.endswith(".gguf"):
            folder = tokenizer_files.save_gguf(kind.removesuffix(".gguf"), folder / "model.gguf")
        found[kind] = linattn.load_model(folder, "numpy"), theirs
    return found


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=40, derandomize=True, deadline=None)
@given(text=texts, data=st.data())
def test_prompts_and_answers_are_those_of_transformers_however_they_are_cut(pairs, kind, text, data):
    model, theirs = pairs[kind]
    if kind.endswith("pieces") and (text.startswith(" ") or "> " in text):
        text = text.replace(
            " ", "a "
        )  # there, a space of the text's own stands for the one that is put first
    if kind == "legacy-pieces.gguf":
        text = text.replace("> ", ">").lstrip(" ") or "a"  # where llama.cpp and transformers differ
    encoding = theirs(text, return_offsets_mapping=True)
    ids = encoding["input_ids"]
    assert model.tokenize(text) == ids
    for special in (False, True):
        assert model.detokenize(ids, special=special) == theirs.decode(ids, skip_special_tokens=not special)

    # The text is cut where its tokens are, and goes into a state part by part.
    starts = sorted({0, *(end for _, end in encoding["offset_mapping"])} - {len(text)})
    starts = [at for at in starts if not at or len(theirs(text[:at])["input_ids"]) < len(ids)]
    starts = [
        at for at in starts if theirs(text[:at])["input_ids"] == ids[: len(theirs(text[:at])["input_ids"])]
    ]
    cuts = sorted({0, len(text), *data.draw(st.lists(st.sampled_from(starts), max_size=2))})
    state, whole = model.new_state(), model.new_state()
    for start, end in itertools.pairwise(cuts):
        model.generate(text[start:end], state=state, max_tokens=0)
    model.logits(ids, whole)
    assert state.lengths == whole.lengths
    np.testing.assert_allclose(model.logits([9], state), model.logits([9], whole), atol=1e-4)

    # Its first tokens are the prompt, and the others the answer.
    count = data.draw(st.integers(1, len(ids)))
    options = {"max_tokens": len(ids) - count, "ignore_eos": True}
    with pytest.MonkeyPatch.context() as patch:
        dictate(patch, [*ids[count:], 0])
        answer = model.generate(ids[:count], **options).text
        assert "".join(model.stream(ids[:count], **options)) == answer
    before = model.detokenize(ids[:count]).removesuffix("\ufffd")
    assert before + answer == theirs.decode(ids, skip_special_tokens=True)


@pytest.mark.parametrize("kind", KINDS)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(texts.filter(lambda text: "<" not in text), min_size=1, max_size=3), st.booleans())
def test_chats_are_those_of_transformers(pairs, kind, contents, continues):
    model, theirs = pairs[kind]
    messages = [{"role": ["user", "assistant"][n % 2], "content": x} for n, x in enumerate(contents)]
    options = {"continue_final_message": True} if continues else {"add_generation_prompt": True}
    assert model.tokenize(messages, **options) == theirs.apply_chat_template(messages, **options)["input_ids"]


@pytest.mark.parametrize("kind", KINDS[1:3] + KINDS[4:])
def test_a_word_keeps_its_space_and_gains_none(pairs, kind, monkeypatch, tmp_path):
    model, theirs = pairs[kind]
    dictate(monkeypatch, theirs.convert_tokens_to_ids(["▁big"]))
    assert model.generate("one", max_tokens=1).text == " big"
    state = model.new_state()
    model.generate("a cup<|im_end|>", max_tokens=0, state=state)
    state.save(tmp_path / "state")
    loaded = linattn.load(tmp_path / "state", "numpy")
    state.rewind(1)
    for own, text in ((state, "a cupful"), (loaded, "a cup<|im_end|>ful")):
        model.generate("ful", max_tokens=0, state=own)
        assert own.lengths == (len(theirs(text)["input_ids"]),)


@pytest.mark.parametrize("kind", KINDS[1:3] + KINDS[4:])
def test_a_prompt_has_one_bos(pairs, kind):
    model, _ = pairs[kind]
    hello, state = [{"role": "user", "content": "one"}], model.new_state()
    for prompt in ("one", "<s>one", hello):
        ids = model.tokenize(prompt)
        assert (ids[0], ids.count(1)) == (1, 1)
    for _ in range(2):
        model.generate(hello, max_tokens=0, state=state)
    assert state.lengths == (2 * len(ids) - 1,)


@pytest.mark.parametrize("kind", KINDS)
def test_an_answer_that_is_cut_inside_a_character_loses_only_that(pairs, kind, monkeypatch):
    model, _ = pairs[kind]
    tokens = model.tokenize("a漢字漢")[-9:]
    dictate(monkeypatch, tokens)
    assert [model.generate("a", max_tokens=n).text for n in (6, 7, 8, 9)] == [*["漢字"] * 3, "漢字漢"]


@pytest.mark.parametrize("kind", KINDS[:2])
def test_decoding_takes_linear_work(pairs, kind, monkeypatch):
    model, _ = pairs[kind]
    stream, longest = tokenizers.decoders.DecodeStream, []

    class Watched:
        """The library's stream decodes again all that it has been given since it last gave text."""

        def __init__(self, **options):
            self.stream, self.waiting = stream(**options), 0

        def step(self, *arguments):
            text = self.stream.step(*arguments)
            self.waiting = 0 if text else self.waiting + 1
            longest.append(self.waiting)
            return text

    monkeypatch.setattr("linattn.models.text.detokenizer.DecodeStream", Watched)
    special, bad, plain = (
        model.tokenize("<|im_start|>")[-1],
        model.tokenize("a漢")[-1],
        model.tokenize("a")[-1],
    )
    ids = [plain, *[special] * 10_000, *[bad] * 10_000, *[319] * 100 * (kind != "bytes")]
    assert model.detokenize(ids) == "a" + "\ufffd" * 10_000
    assert max(longest) <= 1


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.text("ab é日🙂", max_size=20), st.lists(st.text("ab日🙂", min_size=1, max_size=3), max_size=2))
def test_a_stream_gives_no_half_character_and_no_part_of_a_stop_string(pairs, text, stops):
    model, theirs = pairs["bytes"]
    answer = AnswerText(model.prompts.tokenizer, [], stops, hidden=())
    for token in theirs(text)["input_ids"]:
        answer.add(token)
    answer.close(is_cut_short=False)
    shown = answer.text
    assert text.startswith(shown) and not any(stop in shown for stop in stops)
    assert bool(answer.stop_string) == any(stop in text for stop in stops)
    assert text[len(shown) :].startswith(answer.stop_string) if answer.stop_string else shown == text


@pytest.mark.parametrize(
    ("options", "text", "reason"),
    [
        ({}, "oneuser big", "length"),
        ({"special": True}, "one<|im_start|>user big", "length"),
        ({"stop": "<|im_start|>"}, "one", "stop"),
        ({"stop": "<|im_start|>", "special": True}, "one", "stop"),
        ({"stop": "e<|im_start|>us"}, "on", "stop"),
        ({"stop": ["<|im_start|>system", "im_"]}, "oneuser big", "length"),
        ({"stop": ["<|im_start|>system", "eu"]}, "on", "stop"),
        ({"stop_token_ids": [1], "ignore_eos": True}, "one", "stop"),
    ],
)
def test_special_tokens_can_be_shown_and_can_stop_an_answer(pairs, monkeypatch, options, text, reason):
    model, _ = pairs["bytes"]
    tokens = model.tokenize("one<|im_start|>user big")
    dictate(monkeypatch, tokens)
    options["max_tokens"] = len(tokens)
    for answer in (model.generate("a", **options), *linattn.Engine(model).generate(["a"], **options)):
        assert (answer.text, answer.finish_reason, answer.message["role"]) == (text, reason, "assistant")
    assert "".join(model.stream("a", **options)) == text


@pytest.mark.parametrize("named_in", ["tokenizer_config", "special_tokens_map", "config"])
def test_an_answer_ends_at_every_token_that_the_files_name(tmp_path, monkeypatch, named_in):
    tokenizer_files.save_folder("bytes", tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": 0}')
    path = tmp_path / f"{named_in}.json"
    end = {"eos_token_id": 2} if named_in == "config" else {"eos_token": "<|im_end|>"}
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | end))
    model = linattn.load_model(tmp_path, "numpy")
    for token in (0, 2):
        dictate(monkeypatch, [70, token, 70])
        assert model.generate("a", max_tokens=5).tokens == [70, token]


def _flags(content, special):
    return {"content": content, "special": special, "normalized": False, "lstrip": False, "rstrip": False}


@pytest.mark.parametrize(
    "files",
    [
        {
            "tokenizer_config": {
                "added_tokens_decoder": {"321": _flags("<b>", False), "320": _flags("<a>", True)}
            }
        },
        {
            "tokenizer_config": {
                "extra_special_tokens": ["<b>", "<a>"],
                "bos_token": {"__type": "AddedToken", "content": "<c>"},
            }
        },
        {
            "added_tokens": {"<b>": 321, "<a>": 320},
            "special_tokens_map": {"extra_special_tokens": ["<a>"]},
        },
        {"special_tokens_map": {"bos_token": _flags("<a>", True), "eos_token": "<b>"}},
    ],
)
def test_tokens_are_found_wherever_transformers_finds_them(tmp_path, files):
    template = "{{ bos_token }}{{ messages[0].content }}{{ eos_token }}"
    tokenizer_files.save_folder(
        "bytes", tmp_path, chat_template=template, **files.get("tokenizer_config", {})
    )
    for stem in files.keys() - {"tokenizer_config"}:
        (tmp_path / f"{stem}.json").write_text(json.dumps(files[stem]))
    model_files.save(model_files.build("llama", vocab_size=330), tmp_path)
    model, theirs = (
        linattn.load_model(tmp_path, "numpy"),
        transformers.AutoTokenizer.from_pretrained(tmp_path),
    )
    ids, hello = theirs("<a>one<b><c>")["input_ids"], [{"role": "user", "content": "one"}]
    assert model.tokenize("<a>one<b><c>") == ids and max(ids) >= 321
    assert model.detokenize(ids) == theirs.decode(ids, skip_special_tokens=True)
    assert model.tokenize(hello) == theirs.apply_chat_template(hello)["input_ids"]


def test_a_tokenizer_may_be_a_vocabulary_and_merges(tmp_path):
    tokenizer_files.save_folder("bytes", tmp_path, tokenizer_class="Qwen2Tokenizer", eos_token="<|im_end|>")
    model_files.tokenizer().model.save(str(tmp_path))
    (tmp_path / "tokenizer.json").unlink()
    text, theirs = "the river's 123<|im_end|>", transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert linattn.load_model(tmp_path, "numpy").tokenize(text) == theirs(text)["input_ids"]


@pytest.mark.parametrize("kind", [1, 4], ids=["normal", "user-defined"])
def test_a_gguf_files_end_of_turn_is_one_token_whatever_its_type(pairs, tmp_path, kind):
    types = {"tokenizer.ggml.token_type": [kind] * 3 + [1] * (model_files.tokenizer().get_vocab_size() - 3)}
    model = linattn.load_model(tokenizer_files.save_gguf("bytes", tmp_path / "model.gguf", **types), "numpy")
    hello = [{"role": "user", "content": "one<|im_end|><|im_start|>"}]
    assert model.tokenize(hello) == pairs["bytes"][0].tokenize(hello)


def test_a_huge_prompt_is_refused_after_a_small_part_of_it(pairs, monkeypatch):
    model, _ = pairs["bytes"]
    tokenizer, lengths = model.prompts.tokenizer, []
    encoding = tokenizer._encoding
    monkeypatch.setattr(
        tokenizer, "_encoding", lambda x, **given: lengths.append(len(x)) or encoding(x, **given)
    )
    text = "the river " * 5_000_000
    for prompt in (text, *([{"role": role, "content": text}] for role in ("user", "assistant"))):
        with pytest.raises(linattn.InputError, match="context is 2048"):
            model.generate(prompt)
    assert sum(lengths) < 10**6


def test_a_model_keeps_its_own_tokenizer_after_a_change_of_folder(pairs, tmp_path, monkeypatch):
    for name, kind in (("first", "bytes"), ("second", "pieces")):
        tokenizer_files.save_folder(kind, tmp_path / name / "model")
    monkeypatch.chdir(tmp_path / "first")
    model = linattn.load_model("model", "numpy")
    monkeypatch.chdir(tmp_path / "second")
    assert model.tokenize("one big") == pairs["bytes"][1]("one big")["input_ids"]
    shutil.rmtree(tmp_path / "second")


def test_the_lazy_names_are_listed():
    assert {"Model", "Completion", "Engine", "Request", "load", "fla", "transformers"} <= set(dir(linattn))


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("pixtral", ["camel", "Case", " it", "'s", " ", "1", "2", "3", "4", " a漢字", ".\n/", "x"]),
        ("kimi-k2", ["camel", "Case", " it's", " ", "123", "4", " a", "漢字", ".\n", "/x"]),
    ],
)
def test_nemotron_and_kimi_cut_words_in_their_own_ways(name, words):
    cut = tokenizers.pre_tokenizers.Split(tokenizers.Regex(SCHEMES[name].pattern), "isolated")
    assert [word for word, _ in cut.pre_tokenize_str("".join(words))] == words


def test_kimis_tokenizer_is_a_tiktoken_file(tmp_path):
    tokens = [bytes([byte]) for byte in range(256)] + [b"bc", b"ab", b" a", b"bcd", "字".encode()]
    lines = [f"{base64.b64encode(token).decode()} {id}\n" for id, token in enumerate(tokens)]
    model_files.save(model_files.build("llama"), tmp_path)
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    special = {
        "261": {"content": "[BOS]", "special": True},
        "264": {"content": "<|im_end|>", "special": True},
    }
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": special, "bos_token": "[BOS]"}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    model = linattn.load_model(tmp_path, "numpy")
    assert model.tokenize("abcd ab字\xad<|im_end|>") == [97, 259, 32, 257, 260, 0xC2, 0xAD, 264]
    assert model.detokenize([97, 259, 32, 257, 260, 0xC2, 0xAD]) == "abcd ab字\xad"
