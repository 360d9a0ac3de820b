"""Streams of text, chat templates, added tokens, and saving what was assigned."""

import itertools
import json
import random

import pytest

from tests.support.vocabularies import KINDS, SPECIAL, letters_for, scripted, spelt, write_tokenizer
from uopc import llm
from uopc.cli import main

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CHAT = [{"role": "user", "content": "h"}]


@pytest.mark.parametrize("kind", KINDS)
def test_a_stream_continues_a_text_from_any_token(tmp_path, kind):
    tokenizer, dice = scripted(tmp_path, kind=kind).tokenizer, random.Random(0)
    parts = ["a", " ", " a", "  ", "é", "山川", "😀", "\n", "\ufffd", "<s>", "<|turn|>" * 5]
    for _ in range(150):
        ids = tokenizer.encode("".join(dice.choices(parts, k=6)))
        ids.insert(dice.randrange(len(ids)), 279)  # A spare row of the embedding.
        whole = tokenizer.decode(ids, True)
        for cut in range(len(ids) + 1):
            # The characters that the prompt finishes are its own.
            texts = (tokenizer.decode(ids[:end], True) for end in range(cut + 1))
            own = max((text for text in texts if whole.startswith(text)), key=len)
            if "\ufffd" not in whole or cut in (0, len(ids)):
                assert own + "".join(tokenizer.pieces(ids[cut:], ids[:cut])) == whole


@pytest.mark.parametrize("kind", ["byte fallback", "metaspace"])
def test_a_stray_byte_spoils_only_itself(tmp_path, kind):
    tokenizer, ids = scripted(tmp_path, kind=kind).tokenizer, write_tokenizer(tmp_path, kind)
    first, *rest = spelt("山")
    for before, tokens, pieces in (
        ([], [*spelt("空雲"), first, rest[0]], ["空", "雲", "\ufffd\ufffd"]),
        (["a"], [rest[0], *spelt("空"), "▁a"], ["\ufffd", "空", " a"]),
        (["a"], [first, "▁a", *spelt("\ufffd")], ["\ufffd a", "\ufffd"]),
        (["a", first], ["b"], ["b"]),
        (["a", first], [], []),
    ):
        assert list(tokenizer.pieces(map(ids.get, tokens), [*map(ids.get, before)])) == pieces


def test_a_token_may_end_one_character_and_begin_another(tmp_path):
    tokenizer = scripted(tmp_path, kind="byte level").tokenizer
    ids = write_tokenizer(tmp_path, "byte level")
    tokens = [ids[letters_for(data)] for data in (b" \xe5", b"\xb1\xb1a\xe5\xb7", b"\x9d")]
    assert list(tokenizer.pieces(tokens)) == [" ", "山a", "川"]
    assert list(tokenizer.pieces(tokens[1:], tokens[:1])) == ["山a", "川"]
    assert list(tokenizer.pieces(tokens[2:], tokenizer.encode("\ufffd") + tokens[:2])) == ["川"]


def test_a_model_streams_after_a_prompt_that_ends_in_spelt_characters(tmp_path):
    model = scripted(tmp_path, [spelt("海")[-1], *spelt("空雲"), "▁a", "</s>"])
    assert list(model.stream("a 山川海")) == ["空", "雲", " a"]
    assert list(model.stream("a 山川海", until="雲")) == ["空"]


def test_stop_strings_may_name_special_tokens(tmp_path):
    model = scripted(tmp_path, ["a", "b", "<|turn|>", "c", "d", "</s>"])
    for until, text in (
        ("<|turn|>", "b"), ("<|tu", "b"), ("b<|turn|>c", ""), (["e", "<|turn|>c"], "b"),
        ("d</s>", "bc"), ("<|turn|>d", "bcd"), ("turn", "bcd"), ("bc", ""), ("</s>", "bcd"),
    ):  # fmt: skip
        assert "".join(model.stream("a", until=until)) == text, until


def test_switches_reach_the_chat_template(tmp_path, capsys):
    template = "{{ 'a' if enable_thinking is false else documents[0].text if documents else 'c' }}"
    model = scripted(tmp_path, ["a", "b", "c", "d", "</s>"], chat_template=template)
    assert "".join(model.stream(CHAT)) == "d"
    assert "".join(model.stream(CHAT, enable_thinking=False, max_new_tokens=2)) == "bc"
    assert "".join(model.stream(CHAT, documents=[{"text": "b"}])) == "cd"
    for word, text in ("enable_thinking=False", "bcd"), ('documents=[{"text": "b"}]', "cd"):
        assert main(["generate", str(tmp_path), "h", "--var", word]) == 0
        assert capsys.readouterr().out == text + "\n"
    assert main(["generate", str(tmp_path), "h", "--raw", "--var", word]) == 1
    with pytest.warns(UserWarning, match="ignores 'enable_thinkng': is it 'enable_thinking'"):
        model.stream(CHAT, enable_thinkng=False)
    with pytest.warns(UserWarning, match="ignores 'tools'"):
        model.tokenizer.encode_chat(CHAT, tools=[{"name": "f"}])
    with pytest.raises(TypeError, match="no option 'max_tokens': is it 'max_new_tokens'"):
        model.stream(CHAT, max_tokens=2)
    with pytest.raises(TypeError, match="enable_thinking"):
        model.stream("a", enable_thinking=False)


@pytest.mark.parametrize(("change", "text"), [("", "<s>h "), (" | trim", "<s>h")])
def test_the_last_message_can_be_continued(tmp_path, change, text):
    template = "{% for m in messages %}<s>{{ m.content" + change + " }}</s>{% endfor %}c"
    model = scripted(tmp_path, ["h", "▁a", "</s>"], chat_template=template)
    messages = [{"role": "assistant", "content": "h "}]
    assert model.tokenizer.render_chat(messages, continue_final_message=True) == text
    assert "".join(model.stream(CHAT, continue_final_message=True)) == " a"


@pytest.mark.parametrize("in_files", [False, True])
def test_tools_choose_their_own_template_and_it_is_saved(tmp_path, in_files):
    templates = {"default": "plain", "tool_use": "{{ tools | tojson }}"}
    listed = [{"name": name, "template": text} for name, text in templates.items()]
    if in_files:
        (tmp_path / "chat_template.jinja").write_text(templates["default"])
        (more := tmp_path / "additional_chat_templates").mkdir()
        (more / "tool_use.jinja").write_text(templates["tool_use"])
    scripted(tmp_path, chat_template="unused" if in_files else listed).save(tmp_path / "saved")
    tokenizer = llm.load(tmp_path / "saved").tokenizer
    assert tokenizer.render_chat(CHAT) == "plain"
    assert tokenizer.render_chat(CHAT, tools=[{"name": "é"}]) == '[{"name": "é"}]'


def test_templates_know_the_usual_special_tokens_of_a_class(tmp_path):
    options = {"tokenizer_class": "LlamaTokenizerFast", "unk_token": None}
    model = scripted(tmp_path, chat_template="{{ bos_token }}|{{ unk_token }}", **options)
    assert model.tokenizer.render_chat(CHAT) == "<s>|"


FIRST = len(SPECIAL) + len(KINDS["byte fallback"][0])  # The first id beyond tokenizer.json.
TABLE = {FIRST + 1: {"content": "<y>"}, FIRST: {"content": "<x>", "special": True}}


@pytest.mark.parametrize(
    ("options", "files", "shown"),
    [
        ({"added_tokens_decoder": TABLE}, {"added_tokens": {"<z>": FIRST}}, "<y>"),
        ({"pad_token": "<x>"}, {"added_tokens": {"<y>": FIRST + 1, "<x>": FIRST}}, "<y>"),
        ({"additional_special_tokens": ["<y>"], "pad_token": {"content": "<x>"}}, {}, ""),
        ({"extra_special_tokens": {"tool_token": "<y>"}, "eos_token": "<x>"}, {}, ""),
        ({}, {"special_tokens_map": {"additional_special_tokens": ["<x>", "<y>"]}}, ""),
    ],
)
def test_tokens_that_only_other_files_add(tmp_path, options, files, shown):
    for name, content in files.items():
        (tmp_path / f"{name}.json").write_text(json.dumps(content))
    (model := scripted(tmp_path, **options)).save(tmp_path / "saved")
    for tokenizer in model.tokenizer, llm.load(tmp_path / "saved").tokenizer:
        assert tokenizer.encode("<x><y>") == [FIRST, FIRST + 1]
        assert "".join(tokenizer.pieces([FIRST, FIRST + 1])) == shown


def test_an_added_token_that_cannot_have_its_id_warns(tmp_path):
    model = scripted(tmp_path, added_tokens_decoder={FIRST + 2: {"content": "<x>"}})
    with pytest.warns(UserWarning, match=f"the id {FIRST + 2}, which uopc numbers {FIRST}"):
        assert model.tokenizer.encode("<x>") == [FIRST]


def test_what_is_assigned_is_used_and_saved(tmp_path):
    saved, other = tmp_path / "saved", tmp_path / "other"
    model = scripted(tmp_path, ["a", "b", "c", "</s>"], chat_template="old")
    b, c = model.tokenizer.encode("<s>bc")[1:]
    for template, stops in itertools.product(["new", None], [{b, c}, [], c]):
        model.tokenizer.chat_template, model.stop_tokens = template, stops
        model.save(saved)
        again = llm.load(saved)
        assert again.tokenizer.chat_template == template
        assert again.stop_tokens == ({stops} if stops == c else set(stops))
    assert "".join(model.stream("a")) == "b"
    other.mkdir()
    model.tokenizer = scripted(other, kind="byte level", chat_template="other").tokenizer
    model.save(saved)
    assert llm.load(saved).tokenizer.encode("a é") == model.tokenizer.encode("a é")
    (saved / "chat_template.jinja").write_text("left by an earlier model")
    llm.load(tmp_path).save(saved)
    assert (llm.load(saved).tokenizer.chat_template, llm.load(saved).stop_tokens) == ("old", {2})
