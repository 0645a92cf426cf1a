"""`peftbench graphs` and `graphs.measure`. Compiling is slow, so most tests share one study."""

import json
import math
import os
import statistics
import subprocess
import sys
import time

import pytest
import torch
from harness import ROOT, missing_keys

from peftbench.commands import graphs
from peftbench.commands.graphs import measuring, repro, text, timing
from peftbench.core.compat.thunder import import_thunder
from peftbench.core.errors import CompileError

SAMPLE = ROOT / "tests/formats/graphs-1.json"
PLANTED_SECONDS = 0.05


def planted_executor():
    """In Thunder, tanh is slow, cos is wrong and erf fails."""
    thunder = import_thunder()
    executor = thunder.extend.OperatorExecutor("planted")

    def slow(x):
        time.sleep(PLANTED_SECONDS)
        return torch.tanh(x)

    def broken(x):
        raise RuntimeError("planted failure")

    for name, function in {"tanh": slow, "cos": torch.sin, "erf": broken}.items():
        symbol = getattr(thunder.torch, name)
        operator = executor.register_operator(f"planted_{name}", like=symbol, fn=function)
        executor.register_implementation(symbol, operator, checker=lambda _: True)
    return executor


def broken_up(table, index, x):
    rows = table[index]  # Graph 0: Thunder's, inductor's, and Thunder's again.
    rows = torch.sinc(rows) @ table.T
    torch._dynamo.graph_break()
    return rows, slow_block(slow_block(x))


def slow_block(x):
    torch._dynamo.graph_break()
    return x.tanh()


@pytest.fixture(scope="module")
def inputs():
    torch.manual_seed(0)
    table = torch.randn(40, 32)[:, ::2].detach().requires_grad_()
    return table, torch.tensor([39, 0, 7]), torch.randn(4)


@pytest.fixture(scope="module")
def study(inputs):
    return graphs.measure(broken_up, inputs, seconds=0.02, thunder_executors=[planted_executor()])


def part_named(study, graph, name):
    return next(part for part in study.result["parts"] if (part["graph"], part["name"]) == (graph, name))


def test_graphs_break_and_split_where_they_should_and_say_why(study, inputs):
    parts = sorted((part["graph"], part["name"], part["calls"]) for part in study.result["parts"])
    both = {"forward": 1, "backward": 1}
    assert parts == [
        (0, "inductor_1", both),
        (0, "thunder_0", both),
        (0, "thunder_2", both),
        (1, "thunder_0", {"forward": 2}),
    ]
    assert "graph_break" in study.result["graphs"][0]["break"]
    assert "test_graphs.py" in study.result["graphs"][0]["break"]
    assert [bool(part["split_reasons"]) for part in study.result["parts"]].count(True) == 1
    assert "graph 0 inductor_1 goes to inductor: node with name: sinc" in str(study)
    assert inputs[0].grad is None


def test_a_split_graph_is_also_timed_whole(study):
    [whole] = study.result["split_graphs"]
    assert (whole["graph"], whole["used"], whole["calls"]) == (0, "thunder", {"forward": 1, "backward": 1})
    assert [one["status"] for one in whole["executors"].values()] == ["ok"] * 3
    assert "\ngraph 0 whole" in str(study)


def test_a_part_gets_the_real_inputs(study, inputs):
    table, index = study.parts[0].call.inputs
    assert (table.stride(), table.requires_grad) == ((32, 2), True)
    torch.testing.assert_close((table, index), inputs[:2], rtol=0, atol=0)
    torch.testing.assert_close(study.parts[1].call.inputs, [inputs[0][inputs[1]]], rtol=0, atol=0)


def test_the_planted_slow_part_comes_out_on_top(study):
    top = study.result["parts"][0]
    assert (top["graph"], top["used"]) == (1, "thunder")
    assert top["gain_seconds"] > PLANTED_SECONDS  # It is called twice.
    assert str(study).splitlines()[1].startswith("graph 1 thunder_0")
    step = study.result["steps"]["thunder"]
    assert min(step["seconds"], step["parts_seconds"]) >= 2 * PLANTED_SECONDS
    assert step["share"] == step["parts_seconds"] / step["seconds"]


def test_every_executor_agrees_with_eager_in_both_passes(study):
    results = [result for part in study.result["parts"] for result in part["executors"].values()]
    errors = [figures["error"] for result in results for figures in result["passes"].values()]
    assert len(errors) == 3 * 7
    assert all(error < 1e-5 for error in errors)


@pytest.mark.parametrize(("group_by", "groups"), [("part", 4), ("graph", 2), ("executor", 3)])
def test_grouping_keeps_every_row(group_by, groups, study):
    lines = text.details(study.result["parts"], group_by)[1:]
    assert (lines.count(""), len(lines) - groups) == (groups, 3 * 7)


def test_pytest_benchmark_opens_the_file_beside_that_of_format_1(study, tmp_path):
    assert study.save(tmp_path / "new.json")
    found, old = json.loads((tmp_path / "new.json").read_text()), json.loads(SAMPLE.read_text())
    name = "backward-GraphID[0]-SplitModuleName[inductor_1]-executor[eager]"
    row = next(row for row in found["benchmarks"] if row["name"] == name)
    assert f"{name}_max_allocated_memory_MB" in row["extra_info"]
    seconds = row["stats"]["data"]
    wanted = min(seconds), statistics.median(seconds), statistics.stdev(seconds), 1 / statistics.mean(seconds)
    assert [row["stats"][key] for key in ("min", "median", "stddev", "ops")] == pytest.approx(wanted)
    command = [sys.executable, "-m", "pytest_benchmark", "compare", tmp_path / "new.json", SAMPLE, "--csv=table"]
    subprocess.run([*command, "--group-by=param:executor"], cwd=tmp_path, check=True, capture_output=True)
    assert (tmp_path / "table.csv").read_text().count("-executor[") >= len(found["benchmarks"]) + len(old["benchmarks"])
    assert "graph 0 thunder_0" in text.tables(old["peftbench"], "part")


def test_a_repro_script_runs_without_the_project(study, tmp_path):
    script = study.write_repros(tmp_path)[0]
    script.write_text(script.read_text().replace("['planted']", "['sdpa']"))  # That one exists only in this process.
    hidden = "import runpy, sys; sys.modules.update(benchmark_peft=None, peftbench=None)"
    command = [sys.executable, "-c", f"{hidden}; runpy.run_path({script.name!r}, run_name='__main__')"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": ""})
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()]
    assert [row[:2] for row in rows] == [[name, one] for name in measuring.EXECUTORS for one in measuring.PASSES]
    assert all(float(row[-1]) < 1e-5 for row in rows)


def loaded(part):
    namespace = {"__name__": __name__}
    exec(repro.script(part, None), namespace)
    return namespace["Part"](), namespace["make_call"]()


def test_a_repro_keeps_indices_and_strides_and_draws_large_floats(study, inputs):
    table, index = loaded(study.parts[0])[1].inputs
    assert (index.tolist(), table.stride(), table.requires_grad) == ([39, 0, 7], (32, 2), True)
    assert not torch.equal(table, inputs[0])
    assert table.std().item() == pytest.approx(1, abs=0.2)


@pytest.fixture
def no_inductor(monkeypatch):
    """For tests that are not about inductor."""
    monkeypatch.setattr(measuring, "by_inductor", lambda module, call: module)


def test_an_executor_that_fails_or_is_wrong_is_a_row_and_comes_first(no_inductor):
    def function(x):
        x = x.sin()
        torch._dynamo.graph_break()
        x = x.cos()
        torch._dynamo.graph_break()
        return x.erf()

    study = graphs.measure(function, [torch.ones(3)], seconds=0, thunder_executors=[planted_executor()])
    found = [(part["graph"], part["executors"]["thunder"]["status"]) for part in study.result["parts"]]
    assert found == [(1, "wrong"), (2, "failed"), (0, "ok")]
    assert all(part["fastest"] != "thunder" for part in study.result["parts"][:2])
    assert "planted failure" in study.result["steps"]["thunder"]["error"]
    assert "thunder   failed: RuntimeError: planted failure" in str(study)
    assert len(study.as_json()["benchmarks"]) == 8


def test_like_parts_are_measured_once_and_writes_in_place_do_not_pile_up(no_inductor):
    def function(x, y):
        x.mul_(2)
        torch._dynamo.graph_break()
        y.mul_(2)
        torch._dynamo.graph_break()
        y.mul_(3)
        torch._dynamo.graph_break()
        return torch.nn.functional.dropout(x)

    study = graphs.measure(function, [torch.ones(30), torch.ones(30)], seconds=0, thunder_executors=[])
    parts = sorted(study.result["parts"], key=lambda part: part["graph"])
    assert [(part["calls"]["forward"], len(part["twins"])) for part in parts] == [(2, 1), (1, 0), (1, 0)]
    assert study.parts[0].call.inputs[0].tolist() == [2] * 30
    assert [part["executors"]["thunder"]["passes"]["forward"]["error"] for part in parts] == [0, 0, None]


def test_only_outputs_that_the_step_differentiates_get_a_gradient(no_inductor):
    def function(x):
        logits, written = x * 2, x * 3
        loss = logits.sum()
        torch._dynamo.graph_break()
        return loss + written.mul_(2).sum(), logits.detach()

    part = graphs.measure(function, [torch.ones(3, requires_grad=True)], seconds=0, thunder_executors=[]).parts[0]
    outputs = part.module(torch.ones(3))
    assert sorted(outputs[place].sum().item() for place in part.differentiated) == [6, 9]
    assert sorted(outputs[place].ndim for place in part.differentiated) == [0, 1]


def test_a_part_that_only_writes_to_its_input_has_a_backward_pass(no_inductor):
    def function(x, weight):
        y = x * 2
        torch._dynamo.graph_break()
        y.add_(weight @ weight)
        torch._dynamo.graph_break()
        return y.sum()

    x, weight = (torch.full((3, 3), 2.0, requires_grad=True) for _ in range(2))
    part = graphs.measure(function, [x * 1, weight], seconds=0, thunder_executors=[]).parts[1]
    assert part.calls == {"forward": 1, "backward": 1}
    exercise = timing.Exercise.of(part.module, part.call, part.differentiated)
    [incoming] = exercise.incoming.values()
    wanted = torch.autograd.grad(weight @ weight, weight, incoming)[0]
    assert any(torch.allclose(found, wanted) for found in exercise.run(part.module)[1])


def test_parts_with_other_indices_are_not_alike(no_inductor):
    def function(x, first, second, third):
        one = x[first]
        torch._dynamo.graph_break()
        two = x[second]
        torch._dynamo.graph_break()
        return one, two, x[third]

    indices = [torch.tensor([0, 1]), torch.tensor([1, 1]), torch.tensor([0, 1])]
    study = graphs.measure(function, [torch.ones(3), *indices], seconds=0, thunder_executors=[])
    assert [part.calls["forward"] for part in study.parts] == [2, 1]


def test_a_step_that_leaves_the_measured_graphs_has_no_time(no_inductor):
    def function(x):
        return x + 1 if x.cos().sum() > 0.7 else x - 1  # Thunder's cos is wrong.

    study = graphs.measure(function, [torch.zeros(1)], seconds=0, thunder_executors=[planted_executor()])
    assert [step["seconds"] is None for step in study.result["steps"].values()] == [False, False, True]
    assert "new graphs" in study.result["steps"]["thunder"]["error"]


def test_a_gradient_that_is_only_rounding_is_no_error_and_hides_none():
    def attention(x, bias):
        return (x @ (x + bias).T).softmax(-1) @ x

    torch.manual_seed(0)
    inputs = [torch.randn(16, 32).mul(0.3).requires_grad_(), torch.zeros(32, requires_grad=True)]
    exercise = timing.Exercise.of(attention, timing.Call(inputs, torch.device("cpu"), True, None, []), [0])
    wanted = exercise.reference(attention)[1]
    assert timing.worst_error(exercise.run(lambda x, bias: attention(x.double(), bias).float())[1], wanted) < 1e-5
    assert timing.worst_error(exercise.run(lambda x, bias: attention(x, bias) * 1.01)[1], wanted) > 1e-3


def test_bodies_of_higher_order_operators_are_in_the_repro(no_inductor):
    def function(x):
        return torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False) * 2

    study = graphs.measure(function, [x := torch.ones(3, requires_grad=True)], seconds=0, thunder_executors=[])
    module, call = loaded(study.parts[0])
    torch.testing.assert_close(timing.tree_leaves(module(*call.inputs)), [2 * x.sin()])


@pytest.mark.parametrize(
    ("found", "wanted", "error"),
    [([3, 4.5], [3, 4], 0.1), ([-math.inf, 3], [-math.inf, 2], 0.5), ([-3e38, 3], [-3e38, 2], 0.5),
     ([math.nan, 1], [0, 1], math.inf), ([1], [0], math.inf), ([0], [0], 0), ([1, 1], [1], math.inf)],
)  # fmt: skip
def test_errors_are_not_hidden_by_masks_or_nans(found, wanted, error):
    assert timing.worst_error([torch.tensor(found)], [torch.tensor(wanted)]) == pytest.approx(error)


def test_the_command_counts_each_blocks_calls(no_inductor, tmp_path, capfd):
    flags = (
        "--device cpu --seq-length 8 --fixed-num-hidden-layers 3 --lora-targets v_proj --grad-acc-steps 2 --seconds 0"
    )
    flags += f" --gradient-checkpointing --thunder-executors torch --compile eager --max-steps 3 --repro {tmp_path}"
    flags += " --sdpa-backend math"
    assert graphs.main([*flags.split(), "--output", "-"]) == 0
    out, err = capfd.readouterr()
    found = json.loads(out)["peftbench"]
    calls = {part["graph"]: part["calls"] for part in found["parts"]}
    assert calls == {0: {"forward": 4, "backward": 2}, 1: {"forward": 8, "backward": 4}}
    assert {result["status"] for part in found["parts"] for result in part["executors"].values()} == {"ok"}
    assert (found["baseline"], found["parts"][0]["used"], "whole step" in err) == ("eager", "eager", True)
    assert missing_keys(json.loads(SAMPLE.read_text())["peftbench"], found) == []
    namespace = {"__name__": __name__}
    exec(script := (tmp_path / "graph1_thunder_0.py").read_text(), namespace)
    assert "enable_flash_sdp(False)" in script
    assert timing.tree_leaves(namespace["Part"]()(*namespace["make_call"]().inputs))[0].shape == (1, 8, 64)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--devices 2", "one device"),
        ("--kernels fused", "--profile"),
        ("--compile thunder+jit", "no graphs"),
        ("--check", "--check is not for"),
        ("--packing --repro out", "stand-alone"),
        ("--group-by kernel", "invalid choice"),
    ],
)
def test_flags_that_do_not_suit_are_refused(flags, words, capsys):
    with pytest.raises(SystemExit, match="2"):
        graphs.main(flags.split())
    assert words in capsys.readouterr().err


@pytest.mark.parametrize(
    ("iqr", "host", "words"), [(0.05, None, []), (0.05, 0.5, []), (0.2, 0.5, ["unsteady"]), (0.05, 0.9, ["host about"])]
)
def test_a_time_that_may_not_repeat_gets_a_note(iqr, host, words):
    passes = {"forward": {"stats": {"median": 1, "iqr": iqr}, "host_seconds": host}}
    notes = text.doubts({"graph": 0, "name": "thunder_0", "executors": {"thunder": {"passes": passes}}})
    assert all(word in note and "under thunder" in note for word, note in zip(words, notes, strict=True))


def test_a_function_with_no_graph_is_an_error():
    with pytest.raises(CompileError, match="no graph"):
        graphs.measure(lambda: 1)


@pytest.mark.gpu
def test_on_a_gpu_time_is_the_devices_and_memory_is_the_parts():
    x = torch.randn(8192, 8192, device="cuda", requires_grad=True)
    study = graphs.measure(lambda x: x @ x, [x], seconds=0.2)
    for result in study.result["parts"][0]["executors"].values():
        forward, backward = result["passes"].values()
        assert forward["stats"]["min"] > 2 * 8192**3 / 5e15  # No card is that fast, but a launch is.
        assert 0 < forward["host_seconds"] < forward["stats"]["min"]
        assert x.nbytes <= forward["peak_allocated_bytes"] < 2 * x.nbytes <= backward["peak_allocated_bytes"]
