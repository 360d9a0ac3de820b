"""Loading checkpoints, and running edited and backward IRs."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from tests.support.decoders import CONFIG, WEIGHTS, assert_greedy, reference, write
from uopc import Tensor, dtypes, llm, nn, no_grad
from uopc.cli import main
from uopc.errors import GraphError

IDS = [3, 1, 39, 1, 5, 9]
IR = llm.DecoderIR.from_config(llm.ModelConfig.from_dict(CONFIG))
HEAD, TABLE = "lm_head.weight", "model.embed_tokens.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write(tmp_path_factory.mktemp("llama"))


def edited(folder, edit, ir=IR):
    edit(document := json.loads(ir.to_json()))
    (folder / "ir.json").write_text(json.dumps(document))
    return llm.load(folder, ir=llm.DecoderIR.load(folder / "ir.json"))


@no_grad()
def assert_logits(model, **options):
    logits = model(Tensor([IDS]))
    assert logits.dtype is dtypes.float32
    np.testing.assert_allclose(logits.numpy(), [reference(IDS, **options)], atol=1e-4)


def test_weights_stay_in_16_bits_and_are_saved_so(folder, tmp_path):
    llm.load(folder, dtype="bfloat16").save(tmp_path)
    model = llm.load(tmp_path)
    assert {weight.dtype for weight in model.weights.values()} == {dtypes.bfloat16}
    assert nn.state.get_state_dict(model).keys() == WEIGHTS.keys()
    assert_logits(model)


def test_logits_of_new_lengths_share_a_plan(folder, monkeypatch):
    model = llm.load(folder)
    for length in 6, 2, 1, 3, 35:
        with no_grad():
            logits = model(Tensor([ids := (IDS * 6)[:length]])).numpy()
        np.testing.assert_allclose(logits, [reference(ids)], atol=1e-4)
        if length == 2:
            monkeypatch.setattr("uopc.engine.planner.code_key", None)  # A new kernel would call it.


def test_bad_ids_are_refused(folder):
    model = llm.load(folder)
    for ids, error, cause in (
        ([[*IDS[1:], 40]], IndexError, "out of range"),
        ([[*IDS[1:], -1]], IndexError, "out of range"),
        ([[1.0]], TypeError, "must be integers"),
        ([1, 2], ValueError, r"shape \(batch, position\)"),
    ):
        with pytest.raises(error, match=cause), no_grad():
            model(Tensor(ids)).numpy()


def test_an_edited_ir_is_what_runs(folder):
    def swap(document):
        for node in document["nodes"][7::10]:
            node["inputs"].reverse()

    assert_logits(edited(folder, swap), swap=True)
    assert_logits(edited(folder, lambda d: d.update(nodes=d["nodes"][10:])), layers=[1])
    model = edited(folder, lambda d: d["config"].update(rms_norm_eps=0.1, rope_theta=3))
    assert_logits(model, eps=0.1, theta=3)
    assert_greedy(IDS, list(model.generate(IDS, 5)), eps=0.1, theta=3)
    with pytest.raises(ValueError, match="cannot describe an edited IR"):
        model.save(folder / "saved")


def test_the_checkpoint_supplies_what_a_file_leaves_out(folder):
    assert_logits(edited(folder, lambda d: d.update(config=dict(list(d["config"].items())[:4]))))


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda d: d["config"].update(hidden_size=32), "hidden_size 32, and the checkpoint 16"),
        (lambda d: d["nodes"][0].update(op="LAYERNORM"), "weights for no LAYERNORM"),
        (lambda d: d["nodes"][8].update(op="RMSNORM"), "L0 N8 RMSNORM: .* 2 RMSNORM"),
        (lambda d: d["nodes"][8].update(inputs=["IN"]), "has 16 features, and it needs 24"),
        (lambda d: d.update(nodes=d["nodes"][:6]), "ends its layer with 48 features"),
    ],
)
def test_an_ir_that_does_not_fit_is_refused(folder, edit, cause):
    with pytest.raises(GraphError, match=cause):
        edited(folder, edit)


def test_the_backward_ir_gives_the_gradients_that_it_wires(folder, monkeypatch):
    upstream = np.random.default_rng(0).normal(size=(len(IDS), 40)).astype(np.float32)

    def gradients(model):
        (model(Tensor([IDS])) * Tensor(upstream)).sum().backward()
        return {name: weight.grad.numpy() for name, weight in model.weights.items()}

    whole = gradients(llm.load(folder, ir=IR.backward()))
    for name, weight in dict(WEIGHTS).items():
        direction, ends = np.random.default_rng(1).normal(size=weight.shape), []
        for step in 1e-6, -1e-6:
            with monkeypatch.context() as patch:
                patch.setitem(WEIGHTS, name, weight + step * direction)
                ends.append((reference(IDS) * upstream).sum())
        slope = (ends[0] - ends[1]) / 2e-6
        assert (whole[name] * direction).sum() == pytest.approx(slope, rel=1e-3, abs=1e-3), name

    cut = gradients(edited(folder, lambda d: d["nodes"][17].update(inputs=[]), IR.backward()))
    for name, gradient in cut.items():
        if name.startswith(("model.layers.0.self_attn", "model.layers.0.input")):
            assert not gradient.any()
        else:
            assert np.allclose(gradient, whole[name], atol=1e-4) == (name != TABLE)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"model_type": "gemma2"}, "architecture 'gemma2'"),
        ({"model_type": None}, "no model_type"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "ForSequenceClassification"),
        ({"hidden_act": "relu"}, "hidden_act='relu'"),
        ({"rope_scaling": {"type": "longrope"}}, "'longrope'"),
        ({"rope_scaling": {"type": "linear"}}, "factor of the rope type 'linear'"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor=0.5"),
        ({"final_logit_softcapping": 30}, "final_logit_softcapping=30"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantization_config=.*awq"),
        ({"layer_types": ["linear_attention"] * 2}, "'linear_attention'"),
        ({"vocab_size": None}, "no vocab_size"),
        ({"num_key_value_heads": 3}, "num_key_value_heads=3"),
        ({"mlp_bias": True}, "lacks the weights model.layers.0.mlp.down_proj.bias"),
        ({"num_hidden_layers": 1}, "does not use: model.layers.1.input_layernorm.weight"),
        ({"intermediate_size": 8}, r"down_proj.weight is \(16, 24\) in .*, and \(16, 8\)"),
        ({"weights": WEIGHTS | {HEAD: np.zeros((40, 16), "i1")}}, "lm_head.weight is int8"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(options, cause, tmp_path):
    with pytest.raises(ValueError, match=cause):
        llm.load(write(tmp_path, **options))


def test_a_tied_matrix_is_held_once(tmp_path):
    same = WEIGHTS | {HEAD: WEIGHTS[TABLE]}
    for weights in same, *({k: v for k, v in same.items() if k != gone} for gone in (HEAD, TABLE)):
        model = llm.load(write(tmp_path, weights, tie_word_embeddings=True))
        assert model.weights.keys() == WEIGHTS.keys() - {HEAD}
    assert_logits(llm.load(write(tmp_path, tie_word_embeddings=True)))  # These two differ.


@pytest.mark.parametrize(
    "document",
    [
        {"model_type": "t5", "d_model": 8, "num_layers": 2, "is_encoder_decoder": True},
        {"model_type": "whisper", "d_model": 8, "num_hidden_layers": 2},
        {"architectures": ["MambaForCausalLM"], "hidden_size": 8},
    ],
)
def test_another_architecture_is_not_blamed_for_its_keys(document, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(document))
    for read in llm.load, llm.ModelConfig.load:
        with pytest.raises(ValueError, match=r"the architecture '\w+' is unsupported: uopc runs"):
            read(tmp_path)


def test_gguf_is_refused_as_such(tmp_path, capsys):
    for name in "model.Q4_0.gguf", "blob":
        (tmp_path / name).write_bytes(b"GGUF\3\0\0\0")
    for source in tmp_path, *tmp_path.iterdir(), "owner/model/model.gguf":
        with pytest.raises(ValueError, match="the format GGUF is unsupported"):
            llm.load(source)
        assert main(["ir", str(source)]) == 1
        assert "GGUF is unsupported" in capsys.readouterr().err
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    with pytest.raises(ValueError, match="GGUF is unsupported"):
        llm.load(tmp_path)
    assert_logits(llm.load(write(tmp_path)))


def test_an_assigned_weight_is_what_runs_trains_and_is_saved(folder, tmp_path, monkeypatch):
    model, name = llm.load(folder), "model.layers.1.mlp.up_proj.weight"
    assert_logits(model)
    assert_greedy(IDS, before := list(model.generate(IDS, 6)))
    old, model.weights[TABLE].requires_grad = model.weights[name], False
    with monkeypatch.context() as patch:
        patch.setitem(WEIGHTS, name, -2 * WEIGHTS[name])
        model.weights[name] = new = Tensor(WEIGHTS[name]).half()
        assert_logits(model)
        assert_greedy(IDS, after := list(model.generate(IDS, 6)))
        assert after != before
        model(Tensor([IDS])).square().sum().backward()
        assert new.grad.numpy().any()
        assert old.grad is model.weights[TABLE].grad is None
        model.save(tmp_path)
        assert_logits(llm.load(tmp_path))
    model.weights = model.weights | {name: old, HEAD: WEIGHTS[HEAD]}
    assert_logits(model)


def test_gradients_reach_what_an_assigned_weight_is_made_from(folder):
    model, gain = llm.load(folder), Tensor([1.0], requires_grad=True)
    model.weights[HEAD] = model.weights[HEAD].detach() * gain
    model(Tensor([IDS])).sum().backward()
    assert gain.grad.item() == pytest.approx(reference(IDS).sum(), rel=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda m: m.weights.update({"lm_head.wieght": Tensor(1)}), "is it 'lm_head.weight'"),
        (lambda m: m.weights.update({HEAD: Tensor.ones(2)}), r"float32\[2\] cannot replace"),
        (lambda m: m.weights.update({HEAD: m.weights[HEAD].int()}), "int32.* cannot replace"),
        (lambda m: m.weights.pop(HEAD), "must stay a Tensor"),
        (lambda m: setattr(m, "ir", IR.backward()), "assignment to a model's ir"),
    ],
)
def test_a_change_that_cannot_take_effect_warns_once(folder, change, cause, recwarn):
    change(model := llm.load(folder))
    assert_logits(model)
    assert_logits(model)
    (warning,) = recwarn
    assert re.search(cause, str(warning.message))


def test_a_folder_has_no_revisions(folder):
    with pytest.warns(UserWarning, match="ignores revision='v2'"):
        llm.load(folder, revision="v2")


def test_shards_and_where_they_may_lie(tmp_path):
    (folder := tmp_path / "model").mkdir()
    places = {name: f"{number % 2}.safetensors" for number, name in enumerate(WEIGHTS)}
    for shard in set(places.values()):
        write(folder, {k: v for k, v in WEIGHTS.items() if places[k] == shard}, shard)
    with pytest.raises(FileNotFoundError, match=r"neither model\.safetensors nor"):
        llm.load(folder)
    (index := folder / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": places})
    )
    assert_logits(llm.load(folder))
    outside = write(tmp_path) / "model.safetensors"
    for path in "../model.safetensors", str(outside), "a/../../model.safetensors", 7:
        index.write_text(json.dumps({"weight_map": dict.fromkeys(WEIGHTS, path)}))
        with pytest.raises(ValueError, match="outside its folder"):
            llm.load(folder)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_file_is_in_memory_only_once(tmp_path):
    nn.state.safe_save({"w": Tensor(np.ones(16 << 20, np.float32))}, tmp_path / "w")
    script = (
        "import re, sys; from uopc import Context, nn\n"
        "peak = lambda: int(re.search(r'VmHWM:\\s*(\\d+)', open('/proc/self/status').read())[1])\n"
        "before = peak()\n"
        "with Context(DEV='CPU'): nn.state.safe_load(sys.argv[1])\n"
        "print((peak() - before) >> 10)"
    )
    assert 60 < int(subprocess.check_output([sys.executable, "-c", script, tmp_path / "w"])) < 96
