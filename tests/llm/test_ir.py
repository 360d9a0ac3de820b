"""Configs, the decoder IR, its files, and `uopc ir`."""

import json
import subprocess
import sys
from dataclasses import astuple

import pytest

from tests.support.decoders import CONFIG
from tests.support.paths import FIXTURES
from uopc.cli import main
from uopc.errors import GraphError
from uopc.llm import DecoderIR, ModelConfig

LEAST = {"num_hidden_layers": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2}
IR = DecoderIR.from_config(ModelConfig.from_dict(CONFIG))


def loaded(folder, document):
    (folder / "ir.json").write_text(json.dumps(document))
    return DecoderIR.load(folder / "ir.json")


@pytest.mark.parametrize(
    ("document", "fields"),
    [
        (LEAST, (1, 8, 12, 2, 2, 0, 0, 1e-5, 0)),
        (
            LEAST | {"model_type": "qwen2", "num_kv_heads": None},
            (1, 8, 12, 2, 2, 151936, 32768, 1e-6, 1e4),
        ),
        ({"model_type": "llama"}, (32, 4096, 11008, 32, 32, 32000, 2048, 1e-6, 1e4)),
        ({"model_type": "mistral"}, (32, 4096, 14336, 32, 8, 32000, 131072, 1e-6, 1e4)),
        (LEAST | {"model_type": "mistral"}, (1, 8, 12, 2, 2, 32000, 131072, 1e-6, 1e4)),
        ({"model_type": "gpt2", "rope_theta": 5}, (12, 768, 3072, 12, 12, 50257, 1024, 1e-5, 0)),
        (LEAST | {"rope_parameters": {"rope_theta": 5}}, (1, 8, 12, 2, 2, 0, 0, 1e-5, 5)),
        (
            {"model_type": "gpt2", "n_layer": 3, "n_embd": 8, "n_inner": None, "n_head": 2},
            (3, 8, 32, 2, 2, 50257, 1024, 1e-5, 0),
        ),
        (
            {
                "n_layer": 3, "d_model": 8, "ffn_dim": 9, "n_head": 4, "num_kv_heads": 1,
                "n_vocab": 7, "seq_len": 6, "layer_norm_eps": 0.5, "rope_base": 2,
            },
            (3, 8, 9, 4, 1, 7, 6, 0.5, 2),
        ),
        (
            {"vision_config": {"seq_len": 9}, "d_model": 99, "n_vocab": 7, "text_config": LEAST},
            (1, 8, 12, 2, 2, 7, 0, 1e-5, 0),
        ),
    ],
)  # fmt: skip
def test_aliases_and_defaults(document, fields):
    assert astuple(ModelConfig.from_dict(document))[:9] == fields


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"intermediate_size": None}, "no intermediate_size: expected one of the keys"),
        ({"num_hidden_layers": 0}, "num_layers must be"),
        ({"num_hidden_layers": 10**9}, "num_layers is"),
        ({"hidden_size": "8"}, "hidden_size must be"),
        ({"num_heads": True}, "num_attention_heads must be"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be"),
    ],
)
def test_a_bad_config_names_its_field(change, cause):
    with pytest.raises(ValueError, match=cause):
        ModelConfig.from_dict(LEAST | change)


def test_the_text():
    header, *lines = str(IR).splitlines()
    assert header == (
        "layers=2 hidden_size=16 intermediate_size=24 heads=4 kv_heads=2 vocab=40 ctx=1100 "
        "eps=1e-05 rope_theta=100"
    )
    assert len(lines) == 20
    assert lines[3] == "L0 N3 ADD outputs=[L0:N3:0] inputs=[IN,L0:N2]"
    assert lines[16:18] == [
        "L1 N6 SPLIT outputs=[L1:N6:0,L1:N6:1] inputs=[L1:N5]",
        "L1 N7 SWIGLU outputs=[L1:N7:0] inputs=[L1:N6:0,L1:N6:1]",
    ]
    backward = str(IR.backward()).splitlines()
    assert backward[1] == "L1 N9 ADD_BWD outputs=[L1:N9:0,L1:N9:1] inputs=[IN]"
    assert backward[7] == "L1 N3 ADD_BWD outputs=[L1:N3:0,L1:N3:1] inputs=[L1:N9:0,L1:N4]"


def test_stored_files_still_load_and_are_written_alike(tmp_path):
    ir = DecoderIR.from_config(ModelConfig.from_dict(CONFIG | {"num_hidden_layers": 1}))
    for name, expected in ("decoder-v1.json", ir), ("decoder-backward-v1.json", ir.backward()):
        assert DecoderIR.load(FIXTURES / name) == expected
        expected.save(tmp_path / name)
        assert (tmp_path / name).read_text() == (FIXTURES / name).read_text()


def test_files_of_other_tools(tmp_path):
    nodes = json.loads(IR.to_json())["nodes"]
    config = dict(list(json.loads(IR.to_json())["config"].items())[:4])
    ir = loaded(tmp_path, {"config": config, "nodes": nodes})
    assert (ir.nodes, astuple(ir.config)[4:9]) == (IR.nodes, (4, 0, 0, 1e-5, 0))
    assert loaded(tmp_path, json.loads(ir.to_json())).unstated == ir.unstated != frozenset()
    copies = [node | {"op": node["op"] + "_BWD"} for node in nodes[::-1]]
    assert loaded(tmp_path, {"config": config, "nodes": copies}) == ir.backward()
    wired = json.loads(IR.backward().to_json())["nodes"]
    for node in wired:
        del node["forward"]
    assert loaded(tmp_path, {"config": config, "nodes": wired}) == ir.backward()


def test_a_split_that_is_read_unevenly_survives_a_backward_file(tmp_path):
    document = json.loads(IR.to_json())
    document["nodes"][7]["inputs"] = ["L0:N6:1", "L0:N6:1"]
    backward = loaded(tmp_path, document).backward()
    assert backward.nodes[13].of == (1, 1)
    assert loaded(tmp_path, json.loads(backward.to_json())) == backward
    document = json.loads(IR.backward().to_json())
    del document["nodes"][3]["inputs"][0]
    with pytest.raises(GraphError, match='N6 SPLIT_BWD: "of" must'):
        loaded(tmp_path, document)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"op": "SOFTMAX"}, "L0 N3: unknown op 'SOFTMAX'"),
        ({"op": "ADD_BWD"}, "cannot be mixed"),
        ({"inputs": ["IN", "L0:N42:0"]}, "L0:N42:0 is dangling"),
        ({"inputs": ["IN", "L0:N2:1"]}, "L0:N2:1 is dangling"),
        ({"inputs": ["IN", "L0:N4:0"]}, "L0:N4:0 comes too late"),
        ({"inputs": ["IN", "N2"]}, "'N2' is neither"),
        ({"inputs": ["IN"]}, "takes 2 inputs, got 1"),
        ({"inputs": None}, 'needs a list "inputs"'),
        ({"outputs": ["L0:N5:0"]}, "its outputs must be L0:N3:0"),
        ({"node": 2, "outputs": []}, "two nodes have this id"),
        ({"layer": "0"}, "layer of entry 3"),
    ],
)
def test_a_bad_node_is_refused(change, cause, tmp_path):
    document = json.loads(IR.to_json())
    document["nodes"][3] |= change
    with pytest.raises(GraphError, match=cause):
        loaded(tmp_path, document)


def test_a_bad_file_is_refused(tmp_path):
    document = json.loads(IR.to_json())
    for change, cause in (
        ({"version": 2}, "version 2"),
        ({"nodes": []}, "no nodes"),
        ({"config": {"num_layers": 2}}, "no hidden_size"),
        ({"config": document["config"] | {"num_layers": 1}}, "L1 N0 RMSNORM: num_layers is 1"),
    ):
        with pytest.raises(GraphError, match=cause):
            loaded(tmp_path, document | change)


def test_the_command(tmp_path, capsys):
    (config := tmp_path / "config.json").write_text(json.dumps(CONFIG), "utf-8-sig")
    assert main(["ir", str(tmp_path), "-o", str(saved := tmp_path / "ir.json")]) == 0
    assert main(["ir", "--backward", str(saved), "--json"]) == 0
    assert capsys.readouterr().out == IR.backward().to_json()
    config.write_text("{}")
    for path, cause in (config, "it has no num_layers"), (tmp_path / "no.json", "No such file"):
        assert main(["ir", str(path)]) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert cause in line


def test_only_text_and_the_hub_need_the_extra(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG))
    script = (
        "import sys; sys.modules.update(huggingface_hub=None, tokenizers=None, jinja2=None)\n"
        "from uopc.cli import main\n"
        "main(['ir', sys.argv[1]]); main(['generate', 'some/model', 'Hi'])"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True)
    assert done.stdout == f"{IR}\n"
    assert done.stderr.endswith("huggingface_hub: run pip install '.[llm]' in a clone of uopc\n")
