"""Generation over the KV cache, sampling, text and `uopc generate`."""

import json

import numpy as np
import pytest

from tests.support.decoders import assert_greedy, write
from uopc import Context, GlobalCounters, Tensor, llm, profile
from uopc.cli import main
from uopc.decode.sampling import draw, token_weights
from uopc.engine.plan import Plan
from uopc.llm.text import until

IDS = [3, 1, 39, 1, 5, 9]
TEMPLATE = """{{ bos_token }}
{% for message in messages %}
    {% generation %}{{ message.role }} {{ message.content }} {% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}bot{% endif %}"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write(tmp_path_factory.mktemp("llama"))
    letters = ["<s>", *"▁abcdefghijklmnopqrstuvwxyz0123456789", "<0xC3>", "<0xA9>"]
    vocabulary = {letter: number for number, letter in enumerate(letters)}
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always", "split": True}
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    text = {"Sequence": {"id": "A", "type_id": 0}}
    described = {
        "version": "1.0",
        "added_tokens": [{"id": 0, "content": "<s>", "special": True, **flags}],
        "pre_tokenizer": spaces,
        "post_processor": {
            "type": "TemplateProcessing",
            "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, text],
            "pair": [text, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [0], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": [{"type": "ByteFallback"}, spaces]},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": []},
    }
    (folder / "tokenizer.json").write_text(json.dumps(described))
    options = {"bos_token": {"content": "<s>"}, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(options))
    return folder


@pytest.fixture(scope="module")
def model(folder):
    return llm.load(folder)


def test_nothing_compiles_or_grows_after_the_second_token(model, monkeypatch):
    tokens = model.generate(IDS, 1000, temperature=2, top_k=30, top_p=0.95)
    assert len([next(tokens), next(tokens)]) == 2
    monkeypatch.setattr("uopc.engine.planner.code_key", None)  # Any new kernel would call it.
    used = {GlobalCounters.mem_used for _ in tokens}
    assert len(used) == 1
    for length in 1, 2, 255, 256, 257, 700:
        prompt = np.random.default_rng(length).integers(0, 40, length)
        assert_greedy(prompt, list(model.generate(prompt, 4)))
    assert len(list(model.generate(IDS, 4, temperature=0.5, top_k=3, top_p=0.5))) == 4


def test_a_full_cache_is_an_error(model):
    tokens = model.generate([1] * 1098, 10)
    assert_greedy([1] * 1098, [next(tokens) for _ in range(3)])
    with pytest.raises(ValueError, match="KV cache is full: its capacity is 1100"):
        next(tokens)
    with pytest.raises(ValueError, match="1101 tokens does not fit"):
        model.generate([1] * 1101)


def test_generations_do_not_disturb_each_other(model):
    pairs = zip(model.generate(IDS, 8), model.generate([7], 8), strict=True)
    for prompt, tokens in zip([IDS, [7]], zip(*pairs, strict=True), strict=True):
        assert_greedy(prompt, list(tokens))


def test_rows_of_a_batch_stop_on_their_own(model):
    prompts = [IDS, [7], [2] * 300]
    alone = [list(model.generate(prompt, 12)) for prompt in prompts]
    stop = alone[0][2]
    rows = [row[: row.index(stop) + 1] if stop in row else row for row in alone]
    assert list(model.generate(IDS, 12, stop=[stop])) == rows[0]
    longest = max(map(len, rows))
    assert len(rows[0]) < longest
    steps = model.generate(prompts, 12, stop=[stop])
    assert [*map(list, zip(*steps, strict=True))] == [r + [None] * (longest - len(r)) for r in rows]


def test_stop_tokens_come_from_the_checkpoint(tmp_path):
    assert llm.load(write(tmp_path, eos_token_id=4)).stop_tokens == {4}
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(40)]}))
    assert len(list(llm.load(tmp_path).generate(IDS))) == 1


@pytest.mark.parametrize(
    ("ids", "options", "cause"),
    [
        ([], {}, "empty"),
        ([[1], []], {}, "empty"),
        ([40], {}, "token id 40"),
        ([1.0], {}, "must be integers"),
        ("Hi", {}, "takes text"),
        (IDS, {"max_new_tokens": -1}, "max_new_tokens"),
        (IDS, {"temperature": float("nan")}, "temperature"),
        (IDS, {"top_k": 1.5}, "top_k"),
        (IDS, {"top_p": 2}, "top_p"),
        (IDS, {"stop": "end"}, "stop must be token ids"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(model, ids, options, cause):
    with pytest.raises((ValueError, TypeError, IndexError), match=cause):
        model.generate(ids, **options)


def test_sampling_is_repeatable_and_narrows_to_greedy(model):
    def sample(temperature=3, top_k=39, top_p=0.999, **options):
        return list(model.generate(IDS, 20, temperature, top_k, top_p, **options))

    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    Tensor.manual_seed(0)
    first, second = sample(), sample()
    Tensor.manual_seed(0)
    assert sample() == first != second
    assert sample(top_k=1) == sample(top_p=0) == sample(1e-99) == sample(0, None, None)


@pytest.mark.parametrize(("name", "value"), [("top_k", 3), ("top_p", 0.5), ("seed", 0)])
def test_options_of_sampling_warn_at_temperature_0(model, name, value):
    for start, prompt in (model.generate, IDS), (model.stream, "abc"):
        with pytest.warns(UserWarning, match=f"ignores {name} at temperature 0") as caught:
            start(prompt, **{name: value})
        assert [warning.filename for warning in caught] == [__file__]


def test_options_in_the_generation_config_that_would_change_the_tokens_warn(tmp_path):
    options = {"repetition_penalty": 1.1, "num_beams": 1, "top_k": 20, "use_cache": True}
    (write(tmp_path) / "generation_config.json").write_text(json.dumps(options))
    with pytest.warns(UserWarning, match=r"ignores repetition_penalty=1\.1 in generation_config"):
        llm.load(tmp_path).generate(IDS)


def test_thresholds_keep_ties_and_draws_follow_the_weights():
    logits = Tensor(np.log([[1, 8, 4, 1e-30, 4, 2, 16]], dtype=np.float32))
    for top_k, top_p, kept in (
        (3, 1, [0, 8, 4, 0, 4, 0, 16]),
        (6, 0.5, [0, 8, 0, 0, 0, 0, 16]),
        (2, 0.6, [0, 0, 0, 0, 0, 0, 16]),
        (6, 0.95, [0, 8, 4, 0, 4, 2, 16]),
    ):
        settings = [Tensor([float(value)]) for value in (1, top_k, top_p)]
        np.testing.assert_allclose(token_weights(logits, *settings).numpy() * 16, [kept], 1e-5)
    uniform = (np.arange(34, dtype=np.float32) + 0.5) / 34
    drawn = [draw(logits, Tensor([[u]]), *settings).item() for u in uniform]
    assert np.bincount(drawn).tolist() == kept
    assert [draw(logits, Tensor([[u]]), *settings).item() for u in (0.0, 1 - 2**-24)] == [1, 6]


def test_text_streams_in_whole_characters(model):
    tokenizer = model.tokenizer
    before, ids = tokenizer.encode("un"), tokenizer.encode("th a", add_special_tokens=False)
    ids[3:3] = 38, 39  # The two bytes of é.
    assert list(tokenizer.pieces(ids, before)) == [" ", "t", "h", "é", " ", "a"]
    assert list(tokenizer.pieces(ids[1:4])) == ["t", "h", "\ufffd"]
    assert list(until(["ab", "cE", "NDx", "y"], ["END", "bd"])) == ["a", "bc"]
    assert "".join(until(["ab", "cE", "N"], ["END"])) == "abcEN"


def test_a_stream_leaves_out_its_stop_token(model):
    tokens = list(model.generate(ids := model.tokenizer.encode("abc"), 6))
    last = max(set(tokens), key=tokens.index)
    expected = model.tokenizer.decode(ids + tokens[: tokens.index(last)], True)
    assert "abc" + "".join(model.stream("abc", stop=[last])) == expected != "abc"


def test_chat_templates_run_in_a_sandbox(folder):
    tokenizer, messages = llm.load(folder).tokenizer, [{"role": "user", "content": "hi"}]
    assert tokenizer.render_chat(messages) == "<s>\nuser hi bot"
    assert tokenizer.encode_chat(messages).count(0) == 1
    for tokenizer.chat_template, cause in (
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'config.json' %}", "no loader"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        (None, "has no chat template"),
    ):
        with pytest.raises(ValueError, match=cause):
            tokenizer.render_chat(messages)


def test_the_command(model, folder, capsys):
    tokenizer = model.tokenizer
    ids = tokenizer.encode_chat([{"role": "user", "content": "hi"}])
    assert main(["generate", str(folder), "hi", "-n", "9"]) == 0
    assert capsys.readouterr().out == tokenizer.decode(model.generate(ids, 9), True) + "\n"
    for words, cause in (
        ([str(folder), "hi", "--top-p", "7"], "top_p must be"),
        ([str(folder), "hi", "--capacity", "3"], "capacity of 3"),
        ([str(folder / "absent"), "hi"], "neither a folder nor"),
    ):
        assert main(["generate", *words]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 2, "seed": 1}, {"temperature": 2, "top_p": 0.9, "seed": 1}]
)
def test_one_native_call_makes_several_tokens(model, options, monkeypatch):
    def generate():
        return list(model.generate([IDS, IDS[:2]], 40, stop=(), **options))

    expected, runs, start = generate(), [], Plan.start
    monkeypatch.setattr(
        Plan, "start", lambda *args, **named: runs.append(1) or start(*args, **named)
    )
    assert generate() == expected
    assert len(runs) < 10
    with Context(FIND_NAN=1):  # Which takes one step at a time.
        assert generate() == expected
    assert len(runs) > 40


def test_a_native_call_ends_with_the_last_row(model):
    tokens = list(model.generate(IDS, 12, temperature=3, seed=0, stop=()))
    with profile() as profiled:
        stopped = list(model.generate(IDS, 12, temperature=3, seed=0, stop=tokens[3]))
    assert stopped == tokens[: tokens.index(tokens[3]) + 1]
    heads = [kernel for kernel in profiled.kernels if kernel.lines[0].place == "step/head"]
    assert sum(kernel.calls for kernel in heads) == len(stopped) > 1
