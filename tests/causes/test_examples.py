import importlib.util

import pytest

import commtrace
from tests.causes.support import rows_of, tally
from tests.support.ranks import ROOT, launch


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_all_21_compiled_collectives_of_the_workload_are_explained(tmp_path, cache_tag, backend):
    script = ROOT / "examples/workloads/compiled_tp.py"
    settings = {"BACKEND": backend, "FULLGRAPH": "1", "TORCH_COMPILE_CACHE_KEY_TAG": cache_tag}
    launch(2, "-m", "commtrace", "run", "-o", tmp_path, script, **settings)
    rows = rows_of(commtrace.load(tmp_path))
    gather, scatter = ("all_gather", "[S(1)]", "[R]"), ("reduce_scatter", "[P]", "[S(1)]")
    for rank in range(2):
        assert tally(rows, "cause", rank=rank) == {"compiled": 21, "distribute": 4}
        assert tally(rows, "phase", "module", "op", "src", "dst", cause="compiled", rank=rank) == {
            ("forward", "0.up", *gather): 3,
            ("forward", "0.down", *scatter): 3,
            ("forward", "1.up", *gather): 3,
            ("forward", "1.down", *scatter): 3,
            ("backward", "1.down", *gather): 3,
            ("backward", "1.up", *scatter): 3,
            ("backward", "0.down", *gather): 3,
        }
    model = script.with_name("_model.py")
    (number,) = [n for n, text in enumerate(model.read_text().splitlines(), 1) if "self.up(x)" in text]
    assert tally(rows, "source", "mesh_dim", cause="compiled") == {(f"{model}:{number}", "tp"): 42}


def test_every_collective_of_a_hugging_face_model_is_explained(tmp_path):
    if not all(map(importlib.util.find_spec, ("accelerate", "transformers"))):
        pytest.skip("needs the examples extra")
    output = launch(2, ROOT / "examples/hugging_face.py", tmp_path, HF_HUB_OFFLINE="1")[0]
    assert "model.layers.1.mlp.down_proj" in output
    rows = rows_of(commtrace.load(tmp_path))
    assert None not in {*tally(rows, "cause"), *tally(rows, "source")}
    expected = {
        ("forward", "model.embed_tokens", "all_reduce"): 2,
        ("forward", "lm_head", "all_gather"): 2,
        ("backward", "lm_head", "all_reduce"): 2,
    }
    for layer in range(2):
        for phase, names in (
            ("forward", ["self_attn.o", "mlp.down"]),
            ("backward", ["self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up"]),
        ):
            expected.update({(phase, f"model.layers.{layer}.{name}_proj", "all_reduce"): 2 for name in names})
    assert tally(rows, "phase", "module", "op", rank=1, cause="redistribution", mesh_dim="tp") == expected


def test_all_48_collectives_of_the_spmd_types_workload_are_explained(tmp_path):
    # It imports spmd_types before torch, so tracing begins in the middle of that import.
    script = ROOT / "examples/workloads/spmd_mlp.py"
    outputs = launch(2, "-m", "commtrace", "run", "-o", tmp_path, script)
    assert "commtrace: warning" not in "".join(outputs)
    run = commtrace.load(tmp_path)
    rows = rows_of(run)
    lines = list(enumerate(script.read_text().splitlines(), 1))
    enters, leaves = (f"{script}:{number}" for number, text in lines if "src=spmd" in text)
    gather, scatter = ("all_gather", "[S(0)]", "[R]"), ("reduce_scatter", "[P]", "[S(0)]")
    expected = {}
    for block in "01":
        expected[(block, "forward", enters, *gather)] = expected[(block, "forward", leaves, *scatter)] = 6
        expected[(block, "backward", leaves, *gather)] = expected[(block, "backward", enters, *scatter)] = 6
    assert tally(rows, "module", "phase", "source", "op", "src", "dst") == expected
    assert tally(rows, "cause", "mesh_dim", "kind") == {("redistribution", "tp", "explicit"): 48}
    moves = run.redistributions.select("cause", "mesh", "shape", "dtype", "status").rows()
    assert moves == [("redistribution", "tp=2", [32, 64], "float32", "done")] * 48
